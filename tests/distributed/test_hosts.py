"""Learners on several hosts, each of which is a network namespace with an address of its own."""

import os
import subprocess
import sys

import pytest
import torch
from helpers import saved_tensors, train

import offline_rl as orl

pytestmark = pytest.mark.slow
# It runs in namespaces of its own, so the bridge and the hosts leave no trace on the machine.
TWO_HOSTS = """
mount -t tmpfs none /run
hostname localhost
ip link add bridge type bridge
ip link set bridge up
for n in 0 1; do
    ip netns add host$n
    ip link add port$n type veth peer name eth0 netns host$n
    ip link set port$n master bridge up
    ip -n host$n address add 10.77.0.1$n/24 dev eth0
    ip -n host$n link set eth0 up
    ip -n host$n link set lo up
    mkdir $n
    (cd $n && OFFLINE_RL_CACHE=$PWD/cache ip netns exec host$n timeout 200 "$0" \\
        -m torch.distributed.run --nnodes 2 --node-rank $n --master-addr 10.77.0.10 \\
        -m offline_rl train bc --data "$1" --out run --steps 10 --hidden 128 --device cpu) &
done
wait -n
wait -n
"""


def test_hosts_whose_names_are_loopback_train_as_one_learner_does(cartpole, tmp_path):
    unshare = ["unshare", "--map-root-user", "--net", "--mount", "--uts"]
    if sys.platform != "linux" or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs network namespaces")
    variables = {name: value for name, value in os.environ.items() if "IFNAME" not in name}
    command = [*unshare, "bash", "-ec", TWO_HOSTS, sys.executable, cartpole]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True)
    train(orl.BC(), orl.read(cartpole), tmp_path / "one", steps=10, device="cpu")
    expected = saved_tensors(tmp_path / "one")
    torch.testing.assert_close(saved_tensors(tmp_path / "0" / "run"), expected, atol=1e-4, rtol=0)
