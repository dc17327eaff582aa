"""Each family's facts. Its conditioning is the module of the same name in `pipelines.families`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Encoder:
    prefixes: tuple[str, ...]  # where single files keep it
    folder: str  # where a diffusers folder does
    open_clip: bool = False  # OpenCLIP's tensor names, activation and padding
    projected: bool = False  # it supplies the pooled vector
    unused_layers: int = 0  # final layers that the model never runs, and some files leave out
    used_layers: int | None = None  # set with the above


@dataclass(frozen=True)
class Defaults:
    steps: int = 20
    cfg_scale: float = 7.0
    sampler: str = "euler_a"
    guidance: float | None = None  # None where the model has no such input


@dataclass(frozen=True, kw_only=True)
class Family:
    name: str
    encoders: tuple[Encoder, ...]
    size: int
    size_multiple: int = 8
    defaults: Defaults = Defaults()
    clip_skip: int = 1  # the layer it was trained on, counted from the end
    latent_scale: float
    heads: int | None = None  # per attention layer; None means one per 64 channels
    size_conditioned: bool = False
    probes_prediction: bool = False  # its epsilon and velocity files look alike
    ays: tuple[float, ...]  # Align Your Steps (Sabour et al. 2024): the sigmas for ten steps


_SD_AYS = (14.6146, 6.47458, 3.86367, 2.69462, 1.88419, 1.39438,
           0.964258, 0.652369, 0.397746, 0.151523, 0.0291672)  # fmt: skip
_SDXL_AYS = (14.6146, 6.31845, 3.76818, 2.18115, 1.34052, 0.862072,
             0.555069, 0.379854, 0.233236, 0.111419, 0.0291672)  # fmt: skip
_FIRST, _SECOND = "conditioner.embedders.0.", "conditioner.embedders.1."

FAMILIES = (
    Family(
        name="sd1",
        encoders=(Encoder(("cond_stage_model.transformer.",), "text_encoder"),),
        size=512,
        latent_scale=0.18215,
        heads=8,
        ays=_SD_AYS,
    ),
    Family(
        name="sd2",
        encoders=(
            Encoder(
                ("cond_stage_model.model.", f"{_FIRST}model."),
                "text_encoder",
                open_clip=True,
                unused_layers=1,
                used_layers=23,
            ),
        ),
        size=512,
        clip_skip=2,
        latent_scale=0.18215,
        probes_prediction=True,
        ays=_SD_AYS,
    ),
    Family(
        name="sdxl",
        encoders=(
            Encoder((f"{_FIRST}transformer.",), "text_encoder"),
            Encoder((f"{_SECOND}model.",), "text_encoder_2", open_clip=True, projected=True),
        ),
        size=1024,
        clip_skip=2,
        latent_scale=0.13025,
        size_conditioned=True,
        ays=_SDXL_AYS,
    ),
    Family(
        name="sdxl_refiner",
        encoders=(Encoder((f"{_FIRST}model.",), "text_encoder_2", open_clip=True, projected=True),),
        size=1024,
        clip_skip=2,
        latent_scale=0.13025,
        size_conditioned=True,
        ays=_SDXL_AYS,
    ),
)
