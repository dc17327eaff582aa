"""Lets the engine take a listener that has release 1's method names."""

from functools import wraps
from types import SimpleNamespace
from typing import Any

from devices.legacy.table import load_table
from devices.legacy.warning import warn_renamed


def accept_old_listeners(engine_class: Any) -> Any:
    """Patch the engine's constructor. A listener need not subclass anything, so it is wrapped."""
    construct = engine_class.__init__

    @wraps(construct)
    def init(self: Any, listener: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, _with_current_names(listener), *args, **kwargs)

    engine_class.__init__ = init
    return engine_class


def _with_current_names(listener: Any) -> Any:
    if hasattr(listener, "on_finished") or not hasattr(listener, "finished"):
        return listener
    renames = load_table().attributes["pipelines.engine:Listener"]
    warn_renamed("Listener.finished", "on_finished, and `on_` names for the rest", 3)

    def forward_to(old: str) -> Any:
        return lambda *args: getattr(listener, old)(*args)

    return SimpleNamespace(**{new: forward_to(old) for old, new in renames.items()})
