"""The names of samplers and schedules, and each sampler's defaults."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class SamplerSpec:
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


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower().replace("++", "pp")))


_SAMPLER_SPELLINGS = {
    _bare(spelling): name for name, spec in SAMPLERS.items() for spelling in (name, spec.label)
} | {"ddimtrailing": "ddim", "eulerancestral": "euler_a"}
_SCHEDULER_SPELLINGS = {
    _bare(spelling): name for name, label in SCHEDULERS.items() for spelling in (name, label)
} | {"polyexponential": "exponential"}  # the same at A1111's default rho


def sampler_name(spelling: str) -> str:
    """Our name for a sampler, whatever its case and punctuation. Unknown names pass through."""
    return _SAMPLER_SPELLINGS.get(_bare(spelling.removeprefix("k_")), spelling)


def scheduler_name(spelling: str) -> str:
    return _SCHEDULER_SPELLINGS.get(_bare(spelling), spelling)


def sampler_and_scheduler(spelling: str) -> tuple[str, str | None]:
    """A1111's older names end in their schedule, as "DPM++ 2M Karras" and "k_dpmpp_2m_ka" do."""
    spelt = re.sub(r"_ka$", " karras", re.sub(r"_exp$", " exponential", spelling))
    words = spelt.split(" ", 8)
    for cut in range(1, len(words)):
        sampler, scheduler = (
            sampler_name("".join(words[:cut])),
            scheduler_name("".join(words[cut:])),
        )
        if sampler in SAMPLERS and scheduler in SCHEDULERS:
            return sampler, scheduler
    return sampler_name(spelling), None
