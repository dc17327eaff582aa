"""The names of samplers and schedules, and each sampler's defaults. It imports no torch."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class SamplerSpec:
    """A sampler's display name and defaults."""

    label: str  # as A1111 writes it
    scheduler: str = "discrete"
    eta: float | None = None  # None where the sampler has no such setting


SAMPLERS = {
    "euler": SamplerSpec("Euler"),
    "euler_a": SamplerSpec("Euler a", eta=1.0),
    "heun": SamplerSpec("Heun"),
    "dpm2": SamplerSpec("DPM2", "karras"),
    "dpm++2s_a": SamplerSpec("DPM++ 2S a", "karras", eta=1.0),
    "dpm++2m": SamplerSpec("DPM++ 2M", "karras"),
    "dpm++2mv2": SamplerSpec("DPM++ 2M v2", "karras"),
    "dpm++sde": SamplerSpec("DPM++ SDE", "karras", eta=1.0),
    "dpm++2m_sde": SamplerSpec("DPM++ 2M SDE", "exponential", eta=1.0),
    "dpm++3m_sde": SamplerSpec("DPM++ 3M SDE", "exponential", eta=1.0),
    "unipc": SamplerSpec("UniPC"),
    "ipndm": SamplerSpec("iPNDM"),
    "ipndm_v": SamplerSpec("iPNDM v"),
    "lcm": SamplerSpec("LCM", "lcm"),
    "ddim": SamplerSpec("DDIM", "simple", eta=0.0),
    "tcd": SamplerSpec("TCD", "lcm", eta=0.3),
}

SCHEDULERS = {
    "discrete": "Uniform",
    "normal": "Normal",
    "karras": "Karras",
    "exponential": "Exponential",
    "ays": "Align Your Steps",
    "gits": "GITS",
    "sgm_uniform": "SGM Uniform",
    "simple": "Simple",
    "smoothstep": "Smoothstep",
    "kl_optimal": "KL Optimal",
    "lcm": "LCM",
    "beta": "Beta",
}


def _normalize(spelling: str) -> str:
    return "".join(filter(str.isalnum, spelling.lower().replace("++", "pp")))


def _by_spelling(labels: dict[str, str]) -> dict[str, str]:
    """Map each name and each label, normalized, to the name."""
    by_name = {_normalize(name): name for name in labels}
    by_label = {_normalize(label): name for name, label in labels.items()}
    return by_name | by_label


_SAMPLER_SPELLINGS = _by_spelling({name: spec.label for name, spec in SAMPLERS.items()})
_SAMPLER_SPELLINGS |= {"ddimtrailing": "ddim", "eulerancestral": "euler_a"}
_SCHEDULER_SPELLINGS = _by_spelling(SCHEDULERS)
_SCHEDULER_SPELLINGS["polyexponential"] = "exponential"  # the same at A1111's default rho
_MAX_SPLITS = 8  # a client's text may be long, and each split is tried


def sampler_name(spelling: str) -> str:
    """Return our name for a sampler, in any case and punctuation. Unknown names pass through."""
    return _SAMPLER_SPELLINGS.get(_normalize(spelling.lower().removeprefix("k_")), spelling)


def scheduler_name(spelling: str) -> str:
    """Return our name for a schedule, in any case and punctuation. Unknown names pass through."""
    return _SCHEDULER_SPELLINGS.get(_normalize(spelling), spelling)


def sampler_and_scheduler(spelling: str) -> tuple[str, str | None]:
    """Split a name that may end in its schedule, as "DPM++ 2M Karras" and "k_dpmpp_2m_ka" do."""
    expanded = re.sub(r"_exp$", " exponential", spelling.lower())
    expanded = re.sub(r"_ka$", " karras", expanded)
    words = expanded.split(" ", _MAX_SPLITS)
    for cut in range(1, len(words)):
        sampler = sampler_name("".join(words[:cut]))
        scheduler = scheduler_name("".join(words[cut:]))
        if sampler in SAMPLERS and scheduler in SCHEDULERS:
            return sampler, scheduler
    return sampler_name(spelling), None
