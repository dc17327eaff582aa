import pytest

from tests.support.running import serving

SETTINGS = """
max_queue = 12
job_store_mb = 16
model_turn = 0

[models.distilled]
model = "Stable-diffusion/small.safetensors"
prediction = "v"
defaults = { steps = 2, width = 32, height = 32, sampler = "LCM" }
pinned = { cfg_scale = 1 }
"""


@pytest.fixture(scope="session")
def front(tmp_path_factory, zoo):
    """The demo, on a models folder that was empty at the start. Tests leave it idle."""
    folder = tmp_path_factory.mktemp("front") / "models"
    folder.mkdir()
    (config := folder.parent / "latentd.toml").write_text(SETTINGS)
    with serving("--device=cpu", f"--models-dir={folder}", f"--config={config}") as server:
        for name, path in (
            ("Stable-diffusion/small", zoo.file("sd1")),
            ("ESRGAN/Double", zoo.upscaler()),
        ):
            (link := folder / f"{name}.safetensors").parent.mkdir()
            link.symlink_to(path)
        server.folder, server.url = folder, f"http://127.0.0.1:{server.port}"
        yield server
