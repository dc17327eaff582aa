"""Decides which names a client may reach the server by, as a defense against DNS rebinding.

A web site can point its own name at 127.0.0.1. The browser then treats a local server as that
site's own, and only the Host header shows the difference.
"""

import socket
from fnmatch import fnmatchcase
from ipaddress import ip_address
from urllib.parse import urlsplit

from server.config.settings import Settings

# Nobody can register these in public DNS. They cover host.docker.internal and Kubernetes' names.
_PRIVATE_NAMES = ("*.localhost", "*.internal", "*.local", "*.svc", "localhost.localdomain")


class AllowedHosts:
    """The Host headers that are accepted.

    The check is on if `allowed_hosts` is set, or if only loopback keeps others out.
    """

    def __init__(self, settings: Settings) -> None:
        listed = settings.allowed_hosts
        self._is_checked = bool(listed) or (not settings.api_keys and _is_loopback(settings.host))
        own_names = (settings.host.lower(), socket.gethostname().lower())
        self._patterns = (*_PRIVATE_NAMES, *own_names, *map(_host_name, listed))

    def allows(self, header: str) -> bool:
        """Say whether a request with this Host header may be served."""
        if not self._is_checked:
            return True
        name = _host_name(header)
        if "." not in name or _is_address(name):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._patterns)


def _host_name(text: str) -> str:
    """Return the lower-case name in a Host header or a URL, without its port or final dot."""
    try:
        name = urlsplit(text if "://" in text else f"//{text}").hostname
    except ValueError:
        name = None
    return (name or text).removesuffix(".")


def _is_address(name: str) -> bool:
    try:
        ip_address(name)
    except ValueError:
        return False
    return True


def _is_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):
        return False
    return all(ip_address(address[0]).is_loopback for *_, address in addresses)
