"""Reports `LATENTD_` variables that are not settings, since a typo would otherwise go unseen."""

import difflib
import logging
import os
import re

from server.config.settings import API_KEY_VARIABLE, Settings

log = logging.getLogger(__name__)

_PREFIX = "LATENTD_"
# Kubernetes sets these in every pod, for each Service whose name starts with latentd.
_SERVICE_LINK = re.compile(r".*_(SERVICE_HOST|SERVICE_PORT(_.+)?|PORT_\d+_(TCP|UDP|SCTP)(_.+)?)")
_SERVICE_ADDRESS = ("tcp://", "udp://", "sctp://")


def log_unknown_variables() -> None:
    """Log each variable that has our prefix and no meaning, with the nearest one that has."""
    known = [name.upper() for name in Settings.model_fields]
    known += ["CONFIG", API_KEY_VARIABLE.removeprefix(_PREFIX)]
    for variable, value in sorted(os.environ.items()):
        name = variable.upper()
        if not name.startswith(_PREFIX) or _is_from_kubernetes(name, value):
            continue
        name = name.removeprefix(_PREFIX)
        if name not in known:
            [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
            message = "%s is not a setting, and is ignored; the nearest is %s"
            log.warning(message, variable, _PREFIX + nearest)


def _is_from_kubernetes(name: str, value: str) -> bool:
    if name.endswith("_PORT") and value.startswith(_SERVICE_ADDRESS):
        return True
    return _SERVICE_LINK.fullmatch(name) is not None
