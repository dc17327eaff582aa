import pytest

from pipelines.families.registry import TOKENIZER_REPOSITORIES
from tests.support.hub import contents, mock_hub
from tests.support.running import environment, reply_images, run, serving

pytestmark = pytest.mark.slow


@pytest.fixture
def environments(dits, tmp_path):
    """With the hub, and then without it."""
    repositories = {
        TOKENIZER_REPOSITORIES["t5"]: {"tokenizer.json": dits.tokenizer("chroma").read_bytes()},
        TOKENIZER_REPOSITORIES["qwen"]: {"tokenizer.json": dits.tokenizer("z_image").read_bytes()},
        "someone/painter": contents(dits.folder("flux")),
    }
    with mock_hub(repositories) as (url, _):
        cache = {"HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": url}
        yield environment(**cache, HF_HUB_OFFLINE="0"), environment(**cache)


def test_it_gets_both_tokenizers_for_a_machine_with_no_network(dits, environments):
    online, offline = environments
    assert run("fetch", env=online).returncode == 0
    assert run("fetch", *dits.flags("z_image", tokenizer=None), env=offline).returncode == 0
    with serving(*dits.flags("flux", tokenizer=None), env=offline) as server:
        response = server.post("/txt2img", prompt="a cat", width=32, height=32, steps=1)
        assert reply_images(response) and response.json()["settings"]["guidance"] == 3.5


def test_it_gets_a_repository_with_its_shards_and_its_own_tokenizer(environments):
    online, offline = environments
    assert run("fetch", "--model=someone/painter", env=offline).returncode == 1
    assert run("fetch", "--model=someone/painter", env=online).returncode == 0
    assert (
        "painter has all that it needs"
        in run("fetch", "--model=someone/painter", env=offline).stdout
    )
