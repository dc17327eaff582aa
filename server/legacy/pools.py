"""Lets the job manager take a stand-in for the pool that has release 1's member names."""

from functools import wraps
from typing import Any

from devices.legacy.warning import warn_renamed


class _OldPool:
    """Gives today's names to an object that has release 1's."""

    is_out_of_room = False  # release 1 did not limit the queue's bytes

    def __init__(self, pool: Any) -> None:
        self._pool = pool

    @property
    def accepts_tasks(self) -> bool:
        return bool(self._pool.takes_jobs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pool, name)


def accept_old_pools(manager_class: Any) -> Any:
    """Patch the manager's constructor. A stand-in need not subclass `Pool`, so it is wrapped."""
    construct = manager_class.__init__

    @wraps(construct)
    def init(self: Any, store: Any, pool: Any, *args: Any, **kwargs: Any) -> None:
        if not hasattr(pool, "accepts_tasks") and hasattr(pool, "takes_jobs"):
            warn_renamed("Pool.takes_jobs", "accepts_tasks", 2)
            pool = _OldPool(pool)
        construct(self, store, pool, *args, **kwargs)

    manager_class.__init__ = init
    return manager_class
