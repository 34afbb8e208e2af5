"""Starts a private Ray: loopback only, no dashboard, and no traffic to anyone."""

import atexit
import collections
import contextlib
import functools
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import ray
import ray.util.client
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offline_rl.core.errors import UserError
from offline_rl.execution import janitor
from offline_rl.execution.engines import usable_cpus

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Otherwise a process that renames itself overwrites the variable that the janitor knows it by.
    "SPT_NOENV": "1",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Otherwise Ray keeps its token in the home folder, where workers would not find ours.
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}
_SYSTEM_CONFIG = {
    # Ray ends a worker that idles for a second. Each new one imports torch again.
    "idle_worker_killing_time_threshold_ms": 120_000,
    # It frees objects once a second, which would keep a second's blocks beyond the budget.
    "free_objects_period_milliseconds": 0,
    # With no dashboard, nothing reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    # At Ray's low priority, workers all but stop beside any other busy program.
    "worker_niceness": 0,
}
_CLEANER_LOGGER = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
# The path of a socket may have 103 bytes, of which Ray and our folder take the rest.
_LONGEST_TEMP = 27
_private_node: str | None = None
# By logger: how many of our runs are going on, and the level that it had before the first.
_quieted: collections.Counter[str] = collections.Counter()
_usual_levels: dict[str, int] = {}


def is_private() -> bool:
    return ray.is_initialized() and this_node() == _private_node


def init_ray() -> None:
    """Uses the Ray that the user started, also with `ray start`, or else starts our own."""
    global _private_node
    if ray.is_initialized():
        if ray.util.client.ray.is_connected():
            raise _not_a_driver("Ray Client")
        return
    if address := _cluster_address():
        ray.init(address, logging_level=logging.WARNING)
        return
    home = _private_folder()
    # Without this file in its home, Ray asks the cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Packages installed with `pip --user` are found through the home folder.
    user_base = site.getuserbase()
    # A local Ray is never preempted, and Ray Train's preemption watcher logs an error on starting.
    worker_variables = {"HOME": str(Path.home()), "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}
    # Ray read this variable when it was imported, which may have been before us.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    variables = {"HOME": str(home), "PYTHONUSERBASE": user_base, janitor.MARK: str(home)}
    with mock.patch.dict(os.environ, _PRIVATE_ENVIRONMENT | variables):
        ray.init(
            address="local",
            num_cpus=min(usable_cpus(), max(1, int(ray._private.utils.get_num_cpus()))),
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": worker_variables, "worker_process_setup_hook": _set_up_worker},
            _temp_dir=str(home),
            _system_config=_SYSTEM_CONFIG,
        )
    _private_node = this_node()


def _private_folder() -> Path:
    """A new folder for Ray's home, logs and sockets. It goes with Ray's processes, at exit."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    os.makedirs(parent, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="ray", dir=parent if len(parent) <= _LONGEST_TEMP else "/tmp")
    atexit.register(_shut_down, janitor.Janitor(folder))
    return Path(folder)


def _shut_down(cleaner: janitor.Janitor) -> None:
    try:
        if is_private():
            ray.shutdown()
    finally:
        cleaner.finish()


def _set_up_worker() -> None:
    # With no dashboard to ask, this part of Ray Train would warn once a second.
    logging.getLogger(_CLEANER_LOGGER).setLevel(logging.ERROR)


def _cluster_address() -> str | None:
    """The address in `RAY_ADDRESS`, or that of a live cluster that `ray start` joined here."""
    address = os.environ.get("RAY_ADDRESS")
    if address and "://" in address:
        raise _not_a_driver(f"RAY_ADDRESS={address}")
    if address:
        return None if address == "local" else address
    temp_dir = os.environ.get("TMPDIR", "/tmp") if sys.platform == "linux" else "/tmp"
    address_file = Path(os.environ.get("RAY_TMPDIR", temp_dir), "ray", "ray_current_cluster")
    # A cluster that was killed leaves its file behind.
    with contextlib.suppress(OSError, ValueError):
        address = address_file.read_text().strip()
        host, _, port = address.rpartition(":")
        socket.create_connection((host.strip("[]"), int(port)), timeout=2).close()
        return address
    return None


def _not_a_driver(how: str) -> UserError:
    return UserError(
        f"{how} reaches a cluster from outside, and this has to run on one of its nodes. Start it "
        "with: ray job submit --working-dir . -- YOUR COMMAND. To run here, set RAY_ADDRESS=local."
    )


@contextlib.contextmanager
def quiet(logger_name: str) -> Iterator[None]:
    """Silences one of Ray's loggers while our own work runs on the private Ray."""
    if not is_private():
        yield
        return
    logger = logging.getLogger(logger_name)
    if not _quieted[logger_name]:
        _usual_levels[logger_name] = logger.level
    _quieted[logger_name] += 1
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        _quieted[logger_name] -= 1
        if not _quieted[logger_name]:
            logger.setLevel(_usual_levels[logger_name])


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def on_node(node: str | None = None) -> NodeAffinitySchedulingStrategy:
    """A strategy that pins a task to a node, by default this one."""
    return NodeAffinitySchedulingStrategy(node or this_node(), soft=False)


def has_other_nodes() -> bool:
    return bool(sum(node["Alive"] for node in ray.nodes()) > 1)


def file_fetcher() -> Callable[[str], bytes]:
    """A function that any worker can call, to get the bytes of a file on this node."""
    return functools.partial(_fetch, on_node())


def _fetch(node: NodeAffinitySchedulingStrategy, path: str) -> bytes:
    read = ray.remote(lambda: Path(path).read_bytes()).options(num_cpus=0, scheduling_strategy=node)
    return bytes(ray.get(read.remote()))


def resources_of_this_node() -> dict[str, float]:
    here = this_node()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == here)


def cpus_of_this_node() -> int:
    return max(1, min(usable_cpus(), int(resources_of_this_node().get("CPU", 1))))
