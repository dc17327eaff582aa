"""The images' health check. It finds the server by the same settings that started it."""

import os
import sys
from http.client import HTTPConnection  # urllib would go through http_proxy
from pathlib import Path

from server.config.settings import load_settings


def main() -> None:
    config = os.environ.get("LATENTD_CONFIG")
    settings = load_settings({}, Path(config) if config else None)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    connection = HTTPConnection(host, settings.port, timeout=5)
    try:
        connection.request("GET", "/healthz")
        status = connection.getresponse().status
    except OSError as error:
        sys.exit(f"port {settings.port}: {error}")
    if status != 200:
        sys.exit(f"port {settings.port}: status {status}")


if __name__ == "__main__":
    main()
