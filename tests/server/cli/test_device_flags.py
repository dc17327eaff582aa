"""Which devices are chosen, stable-diffusion.cpp's flags, and the doctor's advice."""

import pytest

from devices.device import Device, DeviceInventory, KernelOptions
from pipelines.checkpoints.identify import identify
from server.cli.doctor import advice
from server.cli.parser import build_parser
from server.cli.settings_flags import settings_from_flags
from server.errors import StartupError
from server.planning.planner import plan_workers
from tests.support.running import environment, run


def machine(*gpus):
    """Return an inventory of GPUs given as name/vendor. The vendor "soft" is a software driver."""
    devices = []
    for gpu in gpus:
        name, vendor = gpu.split("/")
        devices.append(Device(name, "", 2**34, vendor=vendor, software=vendor == "soft"))
    return DeviceInventory([*devices, Device("cpu", "", 2**36)], {"xpu": "built without it"})


@pytest.fixture
def plan(zoo):
    def planned(inventory, *flags):
        given = vars(build_parser().parse_args(["serve", *flags]))
        del given["command"], given["list_devices"]
        return plan_workers(
            settings_from_flags(given), inventory, identify(zoo.file("sd1")), None, 2
        )

    return planned


@pytest.mark.parametrize(
    ("gpus", "chosen"),
    [
        (["vulkan:0/soft", "opencl:0/soft"], ["cpu"]),
        (["vulkan:0/amd", "vulkan:1/soft", "opencl:0/amd"], ["vulkan:0"]),
        (["cuda:0/nvidia", "vulkan:0/nvidia", "vulkan:1/amd"], ["cuda:0", "vulkan:1"]),
        (["vulkan:0/intel", "opencl:0/QUALCOMM"], ["vulkan:0", "opencl:0"]),
    ],
)
def test_each_real_gpu_gets_one_worker(plan, gpus, chosen):
    assert [worker.device.name for worker in plan(machine(*gpus))] == chosen


GPUS = machine("cuda:0/nvidia", "cuda:1/nvidia", "vulkan:0/amd", "opencl:0/soft")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--backend", "CUDA1"], "cuda:1 cuda:1 cuda:1"),
        (["--backend", "all=cpu,Diffusion=cuda0&cuda1"], "cpu cuda:0+cuda:1 cpu"),
        (["--backend", "*=vulkan0,first_stage=opencl0", "--clip-on-cpu"], "cpu vulkan:0 opencl:0"),
        (["--backend", "gpu", "--device=cuda:0", "--vae-on-cpu"], "cuda:0 cuda:0 cpu"),
    ],
)
def test_placement_flags(plan, flags, expected):
    [worker] = plan(GPUS, *flags)
    placements = worker.placements.values()
    assert " ".join("+".join(d.name for d in each.devices) for each in placements) == expected


def test_kernel_options_are_by_component(plan):
    flags = (
        "--diffusion-fa",
        "--fa",
        "--flash-attention=off",
        "--vae-conv-direct",
        "--dtype=te=bf16",
    )
    assert [each.kernel_options for each in plan(GPUS, *flags)[0].placements.values()] == [
        KernelOptions("bf16", "off"),
        KernelOptions("auto", "on"),
        KernelOptions("auto", "off", "on"),
    ]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--backend=yolo=cpu", "no module 'yolo'"),
        ("--backend=cpu,dit=gpu", "name the one for dit"),
        ("--dtype=vae=int8", "dtype.vae"),
        ("--place=dit=cuda:0+vulkan:0", "vulkan:0 needs a process of its own"),
    ],
)
def test_wrong_flags_are_named(plan, flag, message):
    with pytest.raises(StartupError, match=message):
        plan(GPUS, flag)


def test_the_doctor_follows_a_gpu_from_the_bus_to_torch(tmp_path, monkeypatch):
    for slot, kind, vendor in (("a", "0x030000", "0x8086"), ("b", "0x020000", "0x10de")):
        (folder := tmp_path / "sys/bus/pci/devices" / slot).mkdir(parents=True)
        (folder / "class").write_text(f"{kind}\n")
        (folder / "vendor").write_text(f"{vendor}\n")
    [paragraph] = advice(machine(), tmp_path)
    assert "there is no /dev/dri/renderD*" in paragraph and "latentd[vulkan]" in paragraph
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    monkeypatch.setenv("ZE_AFFINITY_MASK", "3")
    [paragraph] = advice(machine("vulkan:0/intel"), tmp_path)
    assert (
        "ZE_AFFINITY_MASK" in paragraph
        and "/whl/xpu" in paragraph
        and "it is vulkan:0" in paragraph
    )
    assert not list(advice(DeviceInventory([]), tmp_path))


def test_a_driver_that_crashes_hides_no_other_device(tmp_path):
    (record := tmp_path / "bad-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: bad\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[latentd.backends]\nbad = os:abort\n")
    listing = run("--list-devices", env=environment(tmp_path)).stdout
    assert "cpu" in [line.split("\t")[0] for line in listing.splitlines()]
