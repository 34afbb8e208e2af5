"""Connects the learners of a run, whether Ray or torchrun started them."""

import contextlib
import os
import socket
from collections.abc import Callable, Iterator

import psutil
import torch

from offline_rl.distributed import heartbeat
from offline_rl.distributed.group import LearnerGroup

_INTERFACE = "GLOO_SOCKET_IFNAME"


@contextlib.contextmanager
def joined(
    start_process_group: Callable[[], None],
    device: torch.device,
    world: int,
    on_node: int,
    local_rank: int,
    first_host: str | None,
) -> Iterator[LearnerGroup]:
    """Gives this learner's group. `first_host` is the address of rank 0."""
    if on_node == world:
        first_host = None
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with contextlib.ExitStack() as stack:
        with _listening_towards(first_host):
            start_process_group()
            group = LearnerGroup.joined(device, on_node, local_rank)
            if first_host:
                stack.enter_context(heartbeat.beating())
        yield group
        group.wait_for_all()


@contextlib.contextmanager
def _listening_towards(first_host: str | None) -> Iterator[None]:
    """Has gloo listen on the interface that reaches `first_host`, if it would choose loopback.

    By default it listens at the address of this host's name, which on Debian is loopback.
    """
    interface = None
    if first_host and _INTERFACE not in os.environ and _has_loopback_name():
        interface = _interface_towards(first_host)
    if interface:
        os.environ[_INTERFACE] = interface
    try:
        yield
    finally:
        if interface:
            del os.environ[_INTERFACE]


def _has_loopback_name() -> bool:
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        # gloo falls back to loopback then.
        return True


def _interface_towards(host: str) -> str | None:
    """The network interface that routes to `host`, or else the first that is not loopback."""
    by_address = {
        each.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for each in addresses
        if each.family == socket.AF_INET and not each.address.startswith("127.")
    }
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError, KeyError):
        # Connecting a datagram socket only looks up the route, and sends nothing to the port.
        probe.connect((host, 1))
        return by_address[probe.getsockname()[0]]
    return next(iter(by_address.values()), None)
