"""Each sampler's code, by name. Names that share code differ in their eta (see the catalog)."""

from functools import partial

from pipelines.sampling import multistep, single_step
from pipelines.sampling.base import Sampler, at_full_signal

IMPLEMENTATIONS: dict[str, Sampler] = {
    "euler": single_step.euler,
    "euler_a": single_step.euler,
    "heun": single_step.heun,
    "dpm2": single_step.dpm2,
    "dpm++2s_a": single_step.dpmpp_2s_ancestral,
    "dpm++2m": multistep.dpmpp_2m,
    "dpm++2mv2": multistep.dpmpp_2m_v2,
    "dpm++sde": at_full_signal(single_step.dpmpp_sde),
    "dpm++2m_sde": at_full_signal(multistep.dpmpp_2m),
    "dpm++3m_sde": at_full_signal(multistep.dpmpp_3m_sde),
    "unipc": multistep.unipc,
    "ipndm": multistep.ipndm,
    "ipndm_v": partial(multistep.ipndm, uneven=True),
    "lcm": single_step.lcm,
    "ddim": single_step.euler,
    "tcd": single_step.tcd,
}
