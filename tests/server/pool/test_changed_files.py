"""A real server whose model file is written to while it has jobs."""

import shutil

import pytest
from safetensors.torch import load_file, save

from benchmarks.reference import psnr
from tests.support.generation import SAME, opened
from tests.support.running import reply_images, serving, until

FIELDS = {"prompt": "a red circle", "width": 64, "height": 64, "steps": 12, "seed": 5}


@pytest.mark.slow
def test_jobs_run_again_on_a_file_that_is_overwritten_in_place(zoo, tmp_path):
    file = tmp_path / "model.safetensors"
    weights = load_file(zoo.file("sd1"))
    file.write_bytes(save(weights))
    other = save({name: each * 0.8 if each.ndim > 1 else each for name, each in weights.items()})
    assert len(other) == file.stat().st_size

    with serving("--device=cpu", f"--model={file}", "--prediction=v", "--max-batch=2") as server:
        [before] = reply_images(server.post("/txt2img", **FIELDS))
        first = server.post("/jobs", **FIELDS, count=16).headers["Location"]
        jobs = [first, *(server.post("/jobs", **FIELDS).headers["Location"] for _ in range(3))]
        until(lambda: server.http.get(first).json()["progress"] > 0.13)
        with file.open("r+b") as opened_file:
            opened_file.write(other)
        images = [opened(server.http.get(f"{job}/images/0?wait=1").content) for job in jobs]
        [after] = reply_images(server.post("/txt2img", **FIELDS))
        assert psnr(before, after) < SAME <= min(psnr(image, after) for image in images)
        assert "file changed" in server.http.get(first).json()["warnings"][-1]

        pid = server.workers()[0]["pid"]
        shutil.copy(zoo.file("sd1"), file)
        until(lambda: server.workers()[0]["pid"] not in (pid, None))
        until(lambda: server.answers("/readyz"))
