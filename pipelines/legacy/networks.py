"""Release 1's ways to reach a family's torch code, and to build a VAE or a remote stage."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from pipelines.engine.calls import Stage, Work
from pipelines.engine.remote import RemoteDevice
from pipelines.families.base import FamilyModel, Inputs, Prompt, family_model
from pipelines.families.registry import FAMILIES
from pipelines.legacy.configs import TEMPORAL, is_video_vae
from pipelines.legacy.constructors import input_spec
from pipelines.specs.component import ComponentSpec
from pipelines.tasks import NamedFile
from pipelines.text.encoder import TextEncoder


def code_of(family: str) -> FamilyModel:
    """Return a family's torch code, by its name."""
    return family_model(FAMILIES[family])


def condition(
    self: FamilyModel, encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
) -> Work[Inputs]:
    """Encode a prompt that is given as separate arguments."""
    return self.encode_prompt(encoders, Prompt(prompt, clip_skip, negative))


def _condition_of(family: str) -> Callable[..., Work[Inputs]]:
    def family_condition(
        encoders: Sequence[TextEncoder], prompt: str, clip_skip: int, negative: bool
    ) -> Work[Inputs]:
        return condition(code_of(family), encoders, prompt, clip_skip, negative)

    return family_condition


plain_condition = _condition_of("sd1")
sdxl_condition = _condition_of("sdxl")
sd3_condition = _condition_of("sd3")
flux_condition = _condition_of("flux")
pixart_condition = _condition_of("pixart")


def build_vae(part: ComponentSpec) -> Any:
    """Build whichever kind of VAE a component is."""
    family = "qwen_image" if is_video_vae(part) else "sd1"
    if part.kind == FAMILIES["svd"].vae.kind or part.config.get("_class_name") == TEMPORAL:
        family = "svd"
    return code_of(family).vae.build(part.config)


def halves(vae: Any) -> tuple[nn.Module, nn.Module]:
    """Split whichever kind of VAE this is into its encoder and decoder."""
    family = "qwen_image" if "z_dim" in vae.config else "sd1"
    if type(vae).__name__ == TEMPORAL:
        family = "svd"
    return code_of(family).vae.split(vae)


def remote_stage(
    self: RemoteDevice, name: str, masks_text: bool, file: NamedFile | None = None
) -> Stage:
    """Return a remote stage, from release 1's flag in place of an `InputSpec`."""
    return self.remote_stage(name, input_spec(masks_text), file)


masks_text = property(lambda stage: "context" in stage.inputs.padded)
family_masks_text = property(lambda family: bool(family_model(family).denoiser.INPUTS.padded))
