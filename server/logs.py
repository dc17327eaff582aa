"""Logging, set up alike in the front and in each worker."""

import logging


def configure_logging(level: str, source: str = "") -> None:
    logging.basicConfig(format=f"%(asctime)s %(levelname)s {source}%(message)s", datefmt="%X")
    for package in ("server", "pipelines", "devices"):
        logging.getLogger(package).setLevel(level.upper())
