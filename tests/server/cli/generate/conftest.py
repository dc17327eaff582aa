import json
from types import SimpleNamespace

import pytest

from server.cli.generate.command import generate
from server.cli.parser import build_parser
from tests.support.mock_server import mock_server


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run `latentd generate` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("LATENTD_API_KEY", raising=False)

    def run(*arguments):
        try:
            code = generate(vars(build_parser().parse_args(["generate", *map(str, arguments)])))
        except SystemExit as stop:
            code = stop.code
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture
def dry_run(cli):
    """Return the requests that some flags make."""

    def run(*arguments):
        result = cli("--dry-run", *arguments)
        assert result.code == 0, result.err
        return [json.loads(line) for line in result.out.splitlines()]

    return run


@pytest.fixture(scope="session")
def _mock_server():
    with mock_server() as server:
        yield server


@pytest.fixture
def server(_mock_server):
    _mock_server.reset()
    return _mock_server
