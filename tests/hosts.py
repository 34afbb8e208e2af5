"""Hosts on one machine: namespaces with their own address, processes, cache and disk.

They are joined by a bridge in one more namespace, so nothing leads to the machine's own network.
"""

import os
import subprocess
import sys

import psutil
from clusters import kill_with_children, wait_for_line

UNSHARE = ["unshare", "--map-root-user", "--net"]
# A tmpfs that each host mounts for itself.
DISK = "/run/disk"
_NAMESPACES = ["--net", "--mount", "--uts", "--pid"]
_BOOT = f"""
mount -t tmpfs none /run
mount -t tmpfs none /dev/shm
mkdir {DISK}
# Without this file, Ray asks the cloud metadata addresses where it is running.
echo '{{}}' > {DISK}/ray_bootstrap_config.yaml
hostname localhost
ip link set lo up
echo booted
sleep 3600
"""


def are_possible():
    return sys.platform == "linux" and subprocess.run([*UNSHARE, "true"]).returncode == 0


def _spawn(command, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return psutil.Popen([str(word) for word in command], **pipes, **options)


class Network:
    def __init__(self):
        boot = "ip link add bridge type bridge; ip link set bridge up; echo booted; sleep 3600"
        self.processes = [_spawn([*UNSHARE, "sh", "-ec", boot])]
        wait_for_line(self.processes[0], "booted")
        self.enter = ["nsenter", f"--target={self.processes[0].pid}", "--user", "--net"]
        self.variables = {}
        self._hosts = 0

    def add_host(self):
        self._hosts += 1
        return Host(self, self._hosts)

    def run(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def close(self):
        for process in self.processes:
            kill_with_children(process)
            process.communicate()


class Host:
    def __init__(self, network, number):
        self.address = f"10.77.0.{number}"
        self._network = network
        self._port = f"port{number}"
        unshare = ["unshare", *_NAMESPACES, "--fork", "--mount-proc"]
        booting = _spawn([*network.enter, *unshare, "sh", "-ec", _BOOT])
        network.processes.append(booting)
        wait_for_line(booting, "booted")
        self._pid = booting.children()[0].pid
        network.run(f"ip link add {self._port} type veth peer name eth0 netns {self._pid}")
        network.run(f"ip link set {self._port} master bridge up")
        self.run("sh", "-ec", f"ip address add {self.address}/24 dev eth0; ip link set eth0 up")

    def spawn(self, *command):
        variables = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("GLOO_", "RAY_", "AWS_", "PYTHONWARNINGS"))
            and "proxy" not in name.lower()
        }
        variables |= dict.fromkeys(["HOME", "TMPDIR", "OFFLINE_RL_CACHE"], DISK)
        variables |= {"PYTHONUNBUFFERED": "1", **self._network.variables}
        enter = ["nsenter", f"--target={self._pid}", "--user", *_NAMESPACES]
        process = _spawn([*enter, "env", f"--chdir={DISK}", *command], env=variables)
        self._network.processes.append(process)
        return process

    def run(self, *command):
        return output_of(self.spawn(*command))

    def cut(self):
        """Its packets vanish, and no connection is told."""
        self._network.run(f"ip link set {self._port} nomaster")

    def mend(self):
        self._network.run(f"ip link set {self._port} master bridge")

    def slow_down(self, rate):
        shaping = f"tc qdisc replace dev {self._port} root tbf rate {rate} burst 64kb latency 400ms"
        self._network.run(shaping)


def output_of(process, code=0):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == code, output
    return output
