"""`latentd inspect`: what a file is and what memory it needs, from its header alone."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pipelines.checkpoints.describe import kind_of
from pipelines.checkpoints.identify import Checkpoint, find_parts
from pipelines.checkpoints.memory import denoiser_activations, estimate_weights, gigabytes
from pipelines.errors import ModelError
from pipelines.formats.index import CheckpointIndex
from pipelines.specs.family import FamilySpec
from pipelines.specs.model import ComponentSpec
from server.cli.tables import print_table

_HEADINGS = ("PART", "PARAMETERS", "STORED", "ON A GPU", "ON THE CPU", "STREAMED", "TYPES")


def _row(name: str, header: CheckpointIndex, compact: bool = False) -> tuple[str, ...]:
    needs, types = estimate_weights(header, compact), Counter[str]()
    for stored in header.tensors.values():
        types[stored.dtype + (" scaled" if stored.scale else "")] += stored.nbytes
    sizes = (
        needs.stored,
        needs.resident(on_host=False, fp32=False),
        needs.resident(on_host=True, fp32=True),
        min(needs.stored, needs.fixed + needs.staging),
    )
    mix = ", ".join(
        f"{kind} {size / max(1, needs.stored):.0%}" for kind, size in types.most_common()
    )
    return name, f"{header.parameters / 1e6:,.1f} M", *map(gigabytes, sizes), mix


def _notes(family: FamilySpec, denoiser: ComponentSpec, missing: list[str]) -> Iterator[str]:
    size = family.size
    values = denoiser_activations(family, denoiser.config, size)
    yield (
        f"A {size}x{size} picture needs about {gigabytes(2 * values)} more on a GPU, "
        f"and {gigabytes(4 * values)} on the CPU."
    )
    yield from (f"It has {each}." for each in missing)


def inspect(path: Path) -> None:
    source = Checkpoint.open(path)
    notes: list[str] = []
    try:
        found = source.denoiser()
    except ModelError as error:
        if source.header is None:
            raise
        print(error)
        print_table([_HEADINGS, _row("all", source.header)])
        raise SystemExit(1) from None
    if found:
        family, denoiser = found
        parts, missing = find_parts(family, source, {})
        print(f"{path}: {family.label}")
        headers = {name: part.header for name, part in ({"diffusion": denoiser} | parts).items()}
        notes += _notes(family, denoiser, missing)
    elif source.header and (kind := kind_of(source.header)):
        print(f"{path}: {kind}")
        headers = {"all": source.header}
    else:
        raise source.refusal("a model that latentd knows")
    compact = bool(found and found[1].header.compact)
    print_table([_HEADINGS, *(_row(name, header, compact) for name, header in headers.items())])
    for note in notes:
        print(note)
    for stored in (each for header in headers.values() for each in header.tensors.values()):
        if len(stored.shape) == 2 and stored.shape[0] > 1:  # not a counter or a list of positions
            stored.require_readable()
