"""Starts a private Ray: loopback only, no dashboard, and no traffic to anyone."""

import atexit
import logging
import os
import secrets
import shutil
import site
import sys
import tempfile
from pathlib import Path
from unittest import mock

import ray

from offline_rl.execution.engines import usable_cpus

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    # Otherwise Ray keeps its token in the home folder, where workers would not find ours.
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}
_SYSTEM_CONFIG = {
    # Ray ends a worker that idles for a second. Each new one imports torch again.
    "idle_worker_killing_time_threshold_ms": 120_000,
    # It frees objects once a second, which would keep a second's frames beyond the budget.
    "free_objects_period_milliseconds": 0,
    # With no dashboard, nothing reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}
_private_node: str | None = None


def is_private() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().get_node_id() == _private_node


def init_ray() -> None:
    """Uses the Ray that the user started or named in RAY_ADDRESS, or else starts our own."""
    global _private_node
    if ray.is_initialized():
        return
    if os.environ.get("RAY_ADDRESS", "local") != "local":
        ray.init(logging_level=logging.WARNING)
        return
    # Without this file in its home, Ray asks the cloud metadata addresses where it is running.
    home = Path(tempfile.mkdtemp(prefix="offline-rl-ray-"))
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    # Packages installed with `pip --user` are found through the home folder.
    user_base = site.getuserbase()
    worker_variables = {"HOME": str(Path.home())}
    # Ray read this variable when it was imported, which may have been before us.
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    with mock.patch.dict(os.environ, _PRIVATE, HOME=str(home), PYTHONUSERBASE=user_base):
        ray.init(
            address="local",
            num_cpus=min(usable_cpus(), max(1, int(ray._private.utils.get_num_cpus()))),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
            runtime_env={"env_vars": worker_variables},
            _system_config=_SYSTEM_CONFIG,
        )
    _private_node = ray.get_runtime_context().get_node_id()


def cpus_of_this_node() -> int:
    here = ray.get_runtime_context().get_node_id()
    node = next(node for node in ray.nodes() if node["NodeID"] == here)
    return min(usable_cpus(), int(node["Resources"].get("CPU", 1)))
