"""Finds the stored tensor that holds each of a network's parameters."""

from pipelines.formats.key_map import TensorSource
from pipelines.specs.component import ComponentSpec


def tensor_source(parameter: str, part: ComponentSpec) -> TensorSource:
    """Return where a parameter lies in the component's file, by the component's key map."""
    source = TensorSource.parse(part.key_map(parameter, part))
    if f"{source.name}.1" not in part.header:
        return source
    # stable-diffusion.cpp gives the pieces of a fused tensor its name, but leaves them apart.
    piece = source.rows[0]
    return TensorSource(f"{source.name}.{piece}" if piece else source.name)
