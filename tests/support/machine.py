"""The real devices of the machine that runs the tests."""

from functools import cache

import pytest

from devices.device import PORTABLE
from devices.discovery import discover


@cache
def inventory():
    return discover()


def portable_devices():
    """As parameters. One that is missing is skipped, or fails in CI."""
    return [pytest.param(f"{each}:0", marks=pytest.mark.needs(each)) for each in PORTABLE]


def every_device(but=()):
    others = {*but, *(f"{each}:0" for each in PORTABLE)}
    return [d.name for d in inventory().devices if d.name not in others] + portable_devices()
