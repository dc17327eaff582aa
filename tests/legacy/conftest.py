from pathlib import Path

import pytest


def pytest_collection_modifyitems(items):
    """Allow old names in this folder. Everywhere else their warning is an error."""
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.filterwarnings("ignore::devices.legacy.LegacyNameWarning"))
