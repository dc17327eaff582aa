import pytest

from devices.device import Device, DeviceInventory
from devices.errors import UnknownDeviceError
from pipelines.checkpoints.identify import identify
from server.config.environment import log_unknown_variables
from server.config.model_settings import ModelSettings
from server.config.settings import Settings, load_settings
from server.errors import StartupError
from server.planning.planner import plan_workers
from tests.support.running import ROOT

CPU = Device("cpu", "", 64 * 2**30)
TWO_CARDS = DeviceInventory(
    [Device("cuda:0", "", 24 * 2**30), Device("cuda:1", "", 8 * 2**30), CPU]
)


@pytest.fixture
def toml(tmp_path):
    def written(text):
        (tmp_path / "a.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return tmp_path / "a.toml"

    return written


@pytest.fixture
def plan(zoo):
    def planned(inventory=TWO_CARDS, config=None, **flags):
        model = identify(zoo.file("sdxl"))
        return plan_workers(load_settings(flags, config), inventory, model, None, threads=8)

    return planned


def placements(plans):
    return [
        " ".join(component.devices[0].name for component in plan.placements.values())
        for plan in plans
    ]


def test_flags_win_over_the_environment_which_wins_over_the_file(toml, monkeypatch):
    monkeypatch.setenv("LATENTD_MAX_BATCH", "2")
    monkeypatch.setenv("LATENTD_MAX_COUNT", "2")
    monkeypatch.setenv("LATENTD_DEVICE", "cuda:0, cuda:1")
    monkeypatch.setenv("LATENTD_PLACE", "te=cpu")
    settings = load_settings(
        {"max_count": "3"}, toml("max_queue = 1\nmax_batch = 1\nmax_count = 1\n")
    )
    assert (settings.max_queue, settings.max_batch, settings.max_count) == (1, 2, 3)
    assert (settings.device, settings.place.text_encoders) == (["cuda:0", "cuda:1"], "cpu")


def test_the_port_variable_that_kubernetes_injects_is_ignored(monkeypatch):
    monkeypatch.setenv("LATENTD_PORT", "tcp://10.0.0.1:80")
    assert load_settings({}).port == 7860


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle = 'a'", "modle: no such setting"),
        ("port = 'x'", "port: .*integer"),
        ("place = 'gpu=cpu'", "no component 'gpu'.*diffusion"),
        ("place = 'cpu'", "component=device"),
        ("[[workers]]\ndevce = 'cpu'", "workers.0.dev"),
        ("model = ", "not valid TOML"),
    ],
)
def test_bad_settings_are_named(toml, text, message):
    with pytest.raises(StartupError, match=message):
        load_settings({}, toml(text))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, ["cuda:0 cuda:0 cuda:0 cuda:0", "cuda:1 cuda:1 cuda:1 cuda:1"]),
        ({"inventory": DeviceInventory([CPU])}, ["cpu cpu cpu cpu"]),
        ({"place": "te=cpu,vae=CUDA1"}, ["cpu cpu cuda:0 cuda:1"]),
        ({"place": "unet=cuda:1"}, ["cuda:1 cuda:1 cuda:1 cuda:1"]),
        ({"place": "te=cpu+cuda:0", "device": ["cuda:1"]}, ["cpu cuda:0 cuda:1 cuda:1"]),
    ],
)
def test_placement(plan, flags, expected):
    assert placements(plan(**flags)) == expected


def test_flags_override_the_files_workers(plan, toml):
    config = toml("[[workers]]\ndevice = 'cuda:0'\n[workers.placement]\nvae = 'cuda:1'\nte = 'cpu'")
    assert placements(plan(config=config, place="vae=cpu")) == ["cpu cpu cuda:0 cpu"]
    assert placements(plan(config=config, device=["cpu"])) == ["cpu cpu cpu cpu"]


def test_shared_devices_and_threads_are_divided(plan):
    first, second = plan(device=["cuda:0", "cuda:1"], place="te=cpu,vae=cuda:1")
    assert (first.threads, first.memory_shares["cpu"], first.memory_shares["cuda:0"]) == (4, 0.5, 1)
    visitor, resident = first.memory_shares["cuda:1"], second.memory_shares["cuda:1"]
    assert 0.49 < visitor < resident and visitor + resident == pytest.approx(1)


def test_wrong_placements_are_refused(plan):
    with pytest.raises(UnknownDeviceError, match="cuda:0, cuda:1, cpu"):
        plan(place="upscaler=cuda:2")
    with pytest.raises(StartupError, match="3 devices, but the model has 2"):
        plan(place="te=cpu+cpu+cpu")


def test_every_setting_is_documented():
    manual = (ROOT / "docs/settings.md").read_text()
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []


def test_warmup_sizes():
    def sizes(given):
        return load_settings({"warmup_sizes": given}).sizes_to_warm

    assert sizes("512X768, 1024") == ((512, 768), (1024, 1024))
    assert (sizes("none"), sizes([])) == ((), None)
    with pytest.raises(StartupError, match="warmup_sizes: '768x' is not a size"):
        sizes("512,768x")


@pytest.mark.parametrize(
    ("flags", "keys"),
    [({}, ["secret"]), ({"api_keys": ","}, ["secret"]), ({"api_keys": "a"}, ["a"])],
)
def test_the_singular_key_variable_never_leaves_a_server_open(monkeypatch, flags, keys):
    monkeypatch.setenv("LATENTD_API_KEY", "secret")
    assert load_settings(flags).api_keys == keys


def test_unknown_variables_are_logged_with_their_nearest_but_not_kubernetes_own(
    monkeypatch, caplog
):
    variables = {
        "LATENTD_MAX_BACH": "secret",
        "LATENTD_MAX_BATCH": "2",
        "LATENTD_API_KEY": "secret",
        "LATENTD_SERVICE_HOST": "10.0.0.1",
        "LATENTD_SERVICE_PORT_HTTP": "80",
        "LATENTD_PORT_80_TCP_ADDR": "10.0.0.1",
        "LATENTD_REDIS_PORT": "tcp://10.0.0.2:6379",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    log_unknown_variables()
    assert caplog.messages == [
        "LATENTD_MAX_BACH is not a setting, and is ignored; the nearest is LATENTD_MAX_BATCH"
    ]


def test_choices_may_be_in_any_letter_case(toml):
    text = """
        log_level = "INFO"
        precision = "BF16"
        weights = "te=Disk+RAM"
        flash_attention = "On"
        [models.A]
        model = "A.safetensors"
        prediction = "V"
    """
    settings = load_settings({}, toml(text))
    assert settings == load_settings({}, toml(text.lower())).model_copy(
        update={"models": {"A": ModelSettings(model="A.safetensors", prediction="v")}}
    )


@pytest.mark.parametrize(
    ("given", "origin"),
    [
        ("https://app.example/", "https://app.example"),
        ("HTTPS://App.example:443/chat", "https://app.example"),
        ("http://localhost:8080/", "http://localhost:8080"),
        ("*", "*"),
    ],
)
def test_an_origin_may_be_pasted_from_the_address_bar(given, origin):
    assert load_settings({"cors_origins": given}).cors_origins == [origin]
