"""The embedded demo model, which `training/demo.py` makes."""

from pathlib import Path

from pipelines.specs.family import SamplingDefaults

FOLDER = Path(__file__).parent.parent / "demo"
NATIVE_SIZE = 64
DEFAULTS = SamplingDefaults(cfg_scale=3.0)  # stronger guidance bends its shapes
DESCRIPTION = (
    "a miniature model that draws one shape. It knows circle, square and triangle; red, green, "
    'blue, yellow, orange and purple; and "on black" or "on white"'
)
