"""A cluster on loopback, started as an operator would, whose nodes are processes."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

HEAD_ID = "f" * 51 + "00000"
RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# `ray start` refuses to add a node while Ray is held to loopback.
WORKER_NODE = """
import os, signal, sys
from ray._private import node, parameter
options = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
# Each node unpacks a job's working folder anew, and must not do so over the head's.
options["runtime_env_dir_name"] = f"resources-{os.getpid()}"
settings = parameter.RayParams(gcs_address=sys.argv[1], num_cpus=int(sys.argv[2]), **options)
kept = node.Node(settings, head=False)
print("joined")
signal.pause()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_with_children(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()


class Cluster:
    def __init__(self, home):
        self.home = home
        self.address = f"127.0.0.1:{free_port()}"
        self.job_port = free_port()
        # Without this file, Ray asks the cloud metadata addresses where it is running.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.env = os.environ | {
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_ADDRESS": self.address,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "test",
            "GLOO_SOCKET_IFNAME": "lo",
            "PYTHONUNBUFFERED": "1",
        }
        self.processes = []

    def start(self, cpus, *, may_add=None, takes_jobs=False):
        """`may_add` has the resources and the most of each type of node, for the autoscaler."""
        flags = ["--head", f"--port={self.address.split(':')[1]}", "--disable-usage-stats"]
        flags += [f"--include-dashboard={takes_jobs}", f"--dashboard-port={self.job_port}"]
        flags += [f"--ray-client-server-port={free_port()}"] if takes_jobs else []
        flags += [f"--num-cpus={cpus}", "--node-ip-address=127.0.0.1", "--block"]
        flags += ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        variables = {}
        if may_add:
            flags.append(f"--autoscaling-config={self._autoscaling_config(cpus, may_add)}")
            variables = {
                "RAY_FAKE_CLUSTER": "1",
                "RAY_enable_autoscaler_v2": "1",
                "AUTOSCALER_UPDATE_INTERVAL_S": "1",
                "RAY_CLOUD_INSTANCE_ID": HEAD_ID,
                "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_ID,
                "RAY_NODE_TYPE_NAME": "ray.head.default",
            }
        head = self.spawn(*RAY, "start", *flags, variables=variables)
        wait_for_line(head, "Ray runtime started")

    def add_node(self, cpus):
        node = self.spawn(sys.executable, "-uc", WORKER_NODE, self.address, cpus)
        wait_for_line(node, "joined")
        return node

    def spawn(self, *command, variables=None, **options):
        process = psutil.Popen(
            [str(word) for word in command],
            env=self.env | (variables or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )
        self.processes.append(process)
        return process

    def run(self, *command, **options):
        """The exit code and all output."""
        process = self.spawn(*command, **options)
        output = process.communicate(timeout=400)[0]
        return process.returncode, output

    def ask(self, expression):
        code = "import json, ray; ray.init(logging_level=50, log_to_driver=False)\n"
        output = self.run(sys.executable, "-c", f"{code}print(json.dumps({expression}))")[1]
        return json.loads(output.splitlines()[-1])

    def _autoscaling_config(self, head_cpus, may_add):
        types = {"ray.head.default": ({"CPU": head_cpus}, 0), **may_add}
        provider = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        config = {
            "cluster_name": "test",
            "max_workers": 8,
            "idle_timeout_minutes": 5,
            "head_node_type": "ray.head.default",
            "available_node_types": {
                name: {"resources": resources, "max_workers": most, "node_config": {}}
                for name, (resources, most) in types.items()
            },
            "provider": {
                "type": "external",
                "module": provider,
                "gcs_address": self.address,
                "head_node_id": HEAD_ID,
                "launch_multiple": True,
                "use_node_id_as_ip": True,
                "disable_node_updaters": True,
                "disable_launch_config_check": True,
            },
            "auth": {},
            "file_mounts": {},
            "cluster_synced_files": [],
        }
        for commands in (
            "setup",
            "head_setup",
            "worker_setup",
            "head_start_ray",
            "worker_start_ray",
        ):
            config[f"{commands}_commands"] = []
        (self.home / "autoscaling.json").write_text(json.dumps(config))
        return self.home / "autoscaling.json"


def wait_for_line(process, words):
    """Gives the output up to there."""
    lines = []
    for line in process.stdout:
        lines.append(line)
        if words in line:
            return "".join(lines)
    pytest.fail(f"No line has {words!r}:\n{''.join(lines)}")
