"""A file that a request names may be overwritten in place at any time."""

import numpy as np
import psutil
import pytest
import torch

from pipelines.checkpoints.file_index import fingerprint
from pipelines.errors import AdapterError, ModelError
from pipelines.formats.reader import read_header
from pipelines.loading import settled_files
from pipelines.loading.settled_files import load_settled
from pipelines.models import esrgan
from pipelines.tasks import Control, NamedFile
from pipelines.warning_log import collect_warnings
from pipelines.weights.tensor_reader import CopyingReader
from tests.support import aux_files
from tests.support.aux_files import saved
from tests.support.generation import generate_pixels, photo, task


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(settled_files, "SETTLE_SECONDS", 0)
    path = tmp_path / "ink"
    path.write_text("old")
    return NamedFile("ink", path, fingerprint(path))


@pytest.mark.parametrize("kind", ["controlnet", "decoder"])
def test_a_loaded_network_keeps_its_weights(zoo, kind, tmp_path):
    if kind == "controlnet":
        file = saved(aux_files.controlnet("sd1").state_dict(), tmp_path / "a")
        work = task(steps=1, controls=(Control(file, np.asarray(photo(64, 64))),))
    else:
        file = saved(aux_files.makers_decoder(), tmp_path / "a")
        work = task(steps=1, decoder=file)
    before = generate_pixels(zoo.pipeline("sd1"), work)
    with file.path.open("r+b") as opened:
        opened.write(bytes(file.path.stat().st_size))
    assert np.array_equal(generate_pixels(zoo.pipeline("sd1"), work), before)


def test_a_photomaker_and_an_upscaler_are_not_left_mapped(zoo, tmp_path):
    aux_models = zoo.pipeline("sdxl").aux_models
    aux_models.photomakers.get(aux_files.photomaker_file(tmp_path / "a.bin"))
    aux_models.upscalers.get(saved(esrgan.Compact(16, 2, 2).state_dict(), tmp_path / "b"))
    assert not [each for each in psutil.Process().memory_maps() if str(tmp_path) in each.path]


def test_only_a_tensors_own_part_of_a_shared_storage_is_copied(tmp_path):
    storage = torch.arange(1000.0)
    views = {"first": storage[4:10].view(2, 3).t(), "second": storage[10:]}
    torch.save(views, tmp_path / "a.pt")
    copied = CopyingReader().read(read_header(tmp_path / "a.pt")["first"])
    assert torch.equal(copied, views["first"])
    assert copied.untyped_storage().nbytes() == 24


def test_a_file_that_is_cut_short_after_its_header_was_read_is_an_error(tmp_path):
    path = saved({"a": torch.ones(9000)}, tmp_path / "a").path
    stored = read_header(path)["a"]
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ModelError, match="truncated"):
        CopyingReader().read(stored)


@pytest.mark.parametrize("fails", [False, True])
def test_a_file_that_changes_as_it_loads_is_loaded_again(file, fails):
    def load(file):
        content = file.path.read_text()
        if content == "old":
            file.path.write_text("newer")
            if fails:
                raise ModelError("truncated")
        return content

    with collect_warnings() as warnings:
        assert load_settled(load, "loras", file) == "newer"
    assert len(warnings) == 1 and "rewritten" in warnings[0]


def test_a_file_that_changed_after_the_request_is_given_time_to_settle(file, monkeypatch):
    file.path.write_text("half")
    with monkeypatch.context() as patch:
        writes = ["whole"]
        patch.setattr("time.sleep", lambda _: writes and file.path.write_text(writes.pop()))
        assert load_settled(lambda file: file.path.read_text(), "loras", file) == "whole"


def test_a_file_that_never_settles_is_refused(file):
    def load(file):
        file.path.write_text(file.path.read_text() + "more")

    with pytest.raises(AdapterError, match="'ink' is still being written") as raised:
        load_settled(load, "loras", file)
    assert raised.value.field == "loras"
