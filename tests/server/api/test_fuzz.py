"""Schemathesis, seeded, on the server's own OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.running import environment, serving


@pytest.mark.slow
def test_no_request_gives_a_server_error(tmp_path):
    limits = "--max-steps=2", "--max-count=2", "--max-size=128", "--max-megapixels=2"
    with serving("--device=cpu", *limits) as server:
        command = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.http.base_url}/openapi.json",
        ]
        command += [
            "--seed=1",
            "--checks=not_a_server_error",
            "--phases=examples,fuzzing",
            "--max-examples=25",
        ]
        env = environment(no_proxy="127.0.0.1")
        result = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-4000:]
        assert server.metric("latentd_requests_total") > 100 and "Traceback" not in server.output
