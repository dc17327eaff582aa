import { find } from "./dom.js";

let timer;

export function notify(text) {
  const readingTime = 3000 + 50 * text.length;
  find("#notice").textContent = text;
  clearTimeout(timer);
  timer = setTimeout(() => find("#notice").replaceChildren(), readingTime);
}

export function tellScreenReader(text) {
  find("#announcement").textContent = text;
}

export const notifyingFailure = (action) => async (...given) => {
  try {
    await action(...given);
  } catch (error) {
    notify(error.message);
  }
};
