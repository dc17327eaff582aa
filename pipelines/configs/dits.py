"""What the diffusion transformers have in common: helpers for their configs, keys and memory."""

from pipelines.formats.index import CheckpointIndex
from pipelines.formats.key_map import Rules
from pipelines.specs.component import KeyMap, same_keys

ROTARY_HEAD_WIDTH = 128
# diffusers' last modulation gives scale then shift, and everyone else's shift then scale.
FINAL_LAYER_RULES = {
    "norm_out.linear": "final_layer.adaLN_modulation.1[swapped]",
    "proj_out": "final_layer.linear",
}

_CELLS_PER_PATCH = 4
_TEXT_TOKENS = 512
_STATES_ALIVE = 24


class Naming:
    """Picks one of two names for the same thing: its maker's, or diffusers'."""

    def __init__(self, header: CheckpointIndex, original_keys: KeyMap, marker: str) -> None:
        """`marker` is a prefix that only the maker's names have."""
        self._header = header
        self._is_original = header.has(marker)
        self.key_map: KeyMap = original_keys if self._is_original else same_keys

    def pick(self, original: str, diffusers: str) -> str:
        """Return the name that the file uses."""
        return original if self._is_original else diffusers

    def linear_shape(self, original: str, diffusers: str) -> tuple[int, int]:
        """Return a linear layer's numbers of outputs and inputs."""
        name = f"{self.pick(original, diffusers)}.weight"
        return self._header.side(name), self._header.side(name, 1)


def mlp_rules(ours: str, theirs: str, first: str = "mlp.0", second: str = "mlp.2") -> Rules:
    """Return the rules that rename an embedder of two linear layers."""
    return {f"{ours}.linear_1": f"{theirs}.{first}", f"{ours}.linear_2": f"{theirs}.{second}"}


def transformer_activations(width: int, cells: int) -> int:
    """Estimate the values alive at once in one row's pass, as a multiple of the hidden state."""
    return _STATES_ALIVE * (cells // _CELLS_PER_PATCH + _TEXT_TOKENS) * width
