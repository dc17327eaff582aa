import gc
import os
import shutil

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

from tests.support import fake_backend, tiny, tiny_dits

torch.set_num_threads(1)  # test files run side by side


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs", action="store_true", help="fail, not skip, without a system package"
    )


def pytest_runtest_setup(item):
    for mark in item.iter_markers("needs"):
        if not shutil.which(mark.args[0]):
            stop = pytest.fail if item.config.getoption("--require-programs") else pytest.skip
            stop(f"needs the system package that has {mark.args[0]}")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA or ROCm card")


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return tiny.Zoo(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def dits(tmp_path_factory):
    return tiny_dits.Zoo(tmp_path_factory.mktemp("dits"))


@pytest.fixture(scope="session")
def plugin_folder(tmp_path_factory):
    return fake_backend.install(tmp_path_factory.mktemp("plugin"))


@pytest.fixture
def fake_devices(plugin_folder, monkeypatch):
    monkeypatch.syspath_prepend(plugin_folder)
    gc.collect()
    for record in ("OPERATIONS", "HELD", "PEAK", "UPLOADS"):
        getattr(fake_backend, record).clear()
    return fake_backend.Fake().devices()
