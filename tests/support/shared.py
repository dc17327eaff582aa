"""Facts about published files, kept outside the repository. Tests skip where they are absent."""

import json

import pytest

from pipelines.catalog.stored import Header, Stored
from tests.support.running import ROOT


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs ../shared/{name}")
    return path


def layout(*names):
    tensors = {}
    for name in names:
        path = shared(f"layouts/{name}.json")
        listed = json.loads(path.read_text())["tensors"]
        tensors |= {k: Stored(path, k, tuple(v["shape"]), "F16") for k, v in listed.items()}
    return Header(path, tensors)


def config(name):
    return json.loads(shared(f"layouts/configs/{name}/config.json").read_text())
