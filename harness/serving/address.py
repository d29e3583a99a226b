"""The address that a server listens on, and the token that clients must send."""

import ipaddress
import os
import socket

from harness.config.settings import Server
from harness.errors import ConfigError


def token() -> str | None:
    return os.environ.get("HARNESS_TOKEN") or None


def listen(settings: Server, options: str = "server.host or server.port") -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        if not ipaddress.ip_address(address[0]).is_loopback and not token():
            raise ConfigError(
                f"{settings.host} can be reached from other machines, so it needs a token.\n"
                "  Fix: export HARNESS_TOKEN=$(openssl rand -hex 32), and give clients the same."
            )
        listener = socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"Cannot listen on {settings.host}:{settings.port}: {error}.\n"
            f"  Fix: choose another {options}."
        ) from None
    # Accepted sockets inherit it. Without it, each answer would wait 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def check_address(settings: Server) -> str:
    """The URL, once it is known that a server can listen there."""
    listen(settings).close()
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"http://{host}:{settings.port}"
