"""A server on the demo that a benchmark can start, hurt and start again."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.services import free_port


class Replica:
    def __init__(self, folder: Path, *flags: str) -> None:
        self.port = free_port()
        self.url, self._log = f"http://127.0.0.1:{self.port}", folder / f"{self.port}.log"
        self._command = [sys.executable, "-m", "server", "serve", f"--port={self.port}", *flags]
        self._command += ["--device=cpu", "--log-format=json", f"--state-dir={folder}"]
        self.start()

    def start(self) -> None:
        with self._log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log)

    def wait_for(self, probe: str = "/readyz") -> None:
        while self.process.poll() is None:
            with suppress(httpx.TransportError):
                if httpx.get(self.url + probe, trust_env=False).is_success:
                    return
            time.sleep(0.05)
        raise RuntimeError(f"the server ended:\n{self._log.read_text()[-2000:]}")

    def kill_worker(self) -> None:
        self.wait_for()
        psutil.Process(
            httpx.get(f"{self.url}/devices", trust_env=False).json()["workers"][0]["pid"]
        ).kill()

    def stop(self, *, gently: bool) -> None:
        self.process.terminate() if gently else self.process.kill()
        self.process.wait()

    def memory(self) -> int:
        """The proportional set size of all its processes."""
        front = psutil.Process(self.process.pid)
        return sum(each.memory_full_info().pss for each in (front, *front.children(recursive=True)))

    def log(self) -> list[dict[str, Any]]:
        return [
            json.loads(line) for line in self._log.read_text().splitlines() if line.startswith("{")
        ]
