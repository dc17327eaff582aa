"""Allows release 1's names in this folder. Everywhere else their warning is an error."""

import warnings

import pytest

from devices.legacy import LegacyNameWarning


@pytest.fixture(autouse=True)
def allow_old_names(monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    with warnings.catch_warnings(action="ignore", category=LegacyNameWarning):
        yield
