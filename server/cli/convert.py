"""`latentd convert`."""

import signal
import sys
from pathlib import Path

from pipelines.checkpoints.memory import gigabytes
from pipelines.convert.plan import parse_rules, parse_type, plan_conversion
from server.errors import StartupError


def convert(source: Path, output: Path, type: str | None, rules: list[str], force: bool) -> None:
    plan = plan_conversion(source, output, parse_type(type) if type else None, parse_rules(rules))
    if output.exists() and not force:
        raise StartupError(f"{output}: it exists; --force replaces it")
    from pipelines.convert.writer import write  # torch is slow to import, so mistakes go first

    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda got, _: sys.exit(128 + got))  # which removes the half file
    try:
        write(plan, output)
    except OSError as error:
        raise StartupError(f"{output}: {error.strerror or error}") from error
    print(f"Wrote {output}, {gigabytes(output.stat().st_size)}")
