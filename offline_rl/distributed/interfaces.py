"""Chooses the network interface on which gloo listens for the learners of other hosts."""

import contextlib
import os
import socket
from collections.abc import Iterator

import psutil

_VARIABLE = "GLOO_SOCKET_IFNAME"


@contextlib.contextmanager
def reachable_by(other_hosts: bool) -> Iterator[None]:
    """Make gloo groups within this block.

    Left alone, gloo listens at the address of the host's name, which on Debian is loopback.
    """
    is_needed = other_hosts and _VARIABLE not in os.environ and _has_loopback_name()
    interface = _outward_interface() if is_needed else None
    if interface:
        os.environ[_VARIABLE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[_VARIABLE]


def _has_loopback_name() -> bool:
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        # gloo falls back to loopback then.
        return True


def _outward_interface() -> str | None:
    """The one that leads to the first learner's host. On that host, it may be just the first."""
    by_address = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    }
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError, KeyError):
        # Connecting a datagram socket only looks up the route, and sends nothing.
        probe.connect((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        return by_address[probe.getsockname()[0]]
    return next(iter(by_address.values()), None)
