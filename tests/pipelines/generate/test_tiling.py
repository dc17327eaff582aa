import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from benchmarks.reference import psnr
from devices.errors import OutOfMemoryError
from pipelines.engine.calls import Stage
from pipelines.engine.engine import Engine
from pipelines.generate import tiling
from pipelines.generate.dispatch import run_task
from tests.support.generation import Recorder, generate_pixels, opened, photo, task


def run(work):
    engine = Engine(recorder := Recorder())
    engine.submit(1, work)
    try:
        return recorder.wait(1)[1]
    finally:
        engine.close()


def blur_and_double(tile):
    blurred = functional.avg_pool2d(tile, 5, 1, 2)
    return (functional.interpolate(blurred, scale_factor=2),)


@pytest.mark.parametrize("seed", range(10))
def test_tiles_leave_no_trace_on_a_network_that_sees_only_nearby(seed):
    rng = random.Random(seed)
    x = torch.rand(1, 3, rng.randint(5, 90), rng.randint(25, 90))
    work = tiling.run_tiled(
        Stage("net", "cpu", blur_and_double), x, tiling.Tiling(1, 2, 24, 8), tiled=True
    )
    torch.testing.assert_close(run(work), blur_and_double(x)[0])


def watched(stage, widths, most):
    def limited(tile):
        if tile.shape[3] > most:
            raise OutOfMemoryError
        widths.append(tile.shape[3])
        return stage.run(tile=tile)

    return replace(stage, run=limited)


@pytest.mark.parametrize(("requested", "cells"), [(True, 999), (False, 50)])
def test_the_vae_tiles_on_request_and_after_running_out_of_memory(zoo, requested, cells):
    whole, encoded, decoded = zoo.pipeline("sd1"), [], []
    pipeline = replace(
        whole,
        vae_encode=watched(whole.vae_encode, encoded, 8 * cells),
        vae_decode=watched(whole.vae_decode, decoded, cells),
    )
    # The image repeats, so that each tile has the statistics that group norms see in the whole.
    image = np.tile(np.asarray(photo(64, 64)), (1, 10, 1))
    work = task(width=640, image=image, strength=0.0, steps=20)
    picture = run(run_task(pipeline, replace(work, vae_tiling=requested)))
    assert encoded == [384, 384] and decoded == [48, 48]
    assert psnr(opened(picture.data), generate_pixels(whole, work)) > 30


def test_when_the_smallest_tile_does_not_fit_the_job_fails():
    stage = watched(Stage("net", "cpu", blur_and_double), [], most=4)
    work = tiling.run_tiled(
        stage, torch.rand(1, 3, 99, 99), tiling.Tiling(1, 2, 64, 16), tiled=False
    )
    assert isinstance(run(work), OutOfMemoryError)
