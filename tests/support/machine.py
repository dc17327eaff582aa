"""The real devices of the machine that runs the tests."""

from functools import cache

import pytest

from devices.device import PORTABLE
from devices.discovery import discover


@cache
def inventory():
    return discover()


def every_device():
    """As parameters. A portable back end without a device is skipped, or fails in CI."""
    names = dict.fromkeys([*(d.name for d in inventory().devices), *(f"{b}:0" for b in PORTABLE)])
    marks = {f"{backend}:0": [pytest.mark.needs(backend)] for backend in PORTABLE}
    return [pytest.param(name, marks=marks.get(name, [])) for name in names]
