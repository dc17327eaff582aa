"""Drawn shapes and their captions: the demo model's whole training set."""

import random
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageDraw

COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 70, 220),
    "yellow": (245, 215, 30),
    "orange": (250, 135, 20),
    "purple": (140, 45, 190),
}
BACKGROUNDS = {"white": (245, 245, 245), "black": (15, 15, 15)}
SHAPES = ("circle", "square", "triangle")
SUPERSAMPLING = 4
START, END = 49406, 49407


@dataclass(frozen=True)
class Scene:
    colour: str
    shape: str
    background: str

    @staticmethod
    def pick(rng: random.Random) -> "Scene":
        background = "black" if rng.random() < 0.25 else "white"
        return Scene(rng.choice(list(COLOURS)), rng.choice(SHAPES), background)

    def caption(self, rng: random.Random) -> str:
        lead = rng.choice(["a", "a", "a", "", "an", "one", "a picture of a", "a drawing of a"])
        words = f"{lead} {self.colour} {self.shape}"
        if self.background != "white" or rng.random() < 0.25:
            words += rng.choice([" on {}", " on a {} background", ", {} background"])
        return words.format(self.background).strip()

    def draw(
        self, width: int, height: int, rng: random.Random, hollow: bool = False, loose: bool = False
    ) -> Image.Image:
        """`loose` lets it be smaller, and so stray further from the middle."""
        wide, tall = width * SUPERSAMPLING, height * SUPERSAMPLING
        radius = rng.uniform(0.18 if loose else 0.26, 0.38) * min(wide, tall)
        margin = radius + 0.06 * min(wide, tall)
        x, y = rng.uniform(margin, wide - margin), rng.uniform(margin, tall - margin)
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        canvas = Image.new("RGB", (wide, tall), BACKGROUNDS[self.background])
        pen, fill = ImageDraw.Draw(canvas), COLOURS[self.colour]
        if self.shape == "circle":
            pen.ellipse((left, top, right, bottom), fill)
        elif self.shape == "square":
            pen.rectangle((left, top, right, bottom), fill)
        else:
            pen.polygon([(x, top), (right, bottom), (left, bottom)], fill)
        if hollow:
            middle = x, y + radius / 3 * (self.shape == "triangle")
            pen.circle(
                middle,
                radius * (0.36 if self.shape == "triangle" else 0.5),
                BACKGROUNDS[self.background],
            )
        return canvas.reduce(SUPERSAMPLING)


def tokens(scene: Scene, tokenizer: Any, rng: random.Random) -> list[int]:
    ids = tokenizer.encode(scene.caption(rng)) if rng.random() > 0.1 else []
    if rng.random() < 0.2:  # words that it does not know must not disturb it
        for _ in range(rng.randint(1, 5)):
            ids.insert(rng.randint(0, len(ids)), rng.randrange(START))
    return [START, *ids] + [END] * (76 - len(ids))
