"""Keeps release 1's Python names working. Nothing else in latentd uses them.

`moves.toml` says where each name went, and an import hook applies it. What a rename cannot express
is a thin adapter, in the `legacy` folder of the package that it adapts.
"""

from devices.legacy.importer import install
from devices.legacy.warning import LegacyNameWarning

__all__ = ["LegacyNameWarning", "install"]
