"""Tells that a file is still downloading, from what a downloader keeps beside it."""

from pathlib import Path

# aria2, axel and lftp give the file its full size at once, and fill it in any order.
_PROGRESS_SUFFIXES = (".aria2", ".st", ".lftp-pget-status")
# Browsers and others write under one of these, and may reserve the name with an empty file.
_PARTIAL_SUFFIXES = (".part", ".partial", ".crdownload", ".download", ".incomplete", ".!qB")


def download_marker(path: Path) -> str | None:
    """Return the name of the file which shows that `path` is incomplete, if there is one."""
    has_content = path.is_file() and path.stat().st_size > 0
    suffixes = _PROGRESS_SUFFIXES if has_content else _PROGRESS_SUFFIXES + _PARTIAL_SUFFIXES
    for suffix in suffixes:
        if Path(f"{path}{suffix}").exists():
            return path.name + suffix
    return None
