"""Pong on three hosts whose names are loopback, with its data and its run in S3 on a fourth."""

import shutil
import sys

import hosts
import pytest
import torch
from clusters import RAY, wait_for_line
from helpers import saved_tensors
from hosts import DISK, output_of

import offline_rl as orl

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's `weed`"),
]
STEPS = 40
# The frames do not fit in this budget, so each host maps them from a cache of its own.
TRAIN = f"""
    -m offline_rl train bc --data s3://bucket/pong --resume --steps {STEPS} --checkpoint-every 10
    --batch-size 24 --lr 1e-5 --hidden 32 --device cpu --precision fp32 --memory-budget 70MB
""".split()
WEED_FLAGS = "-master.telemetry=false -volume.max=200 -master.volumeSizeLimitMB=16"
# Copies a folder to the store, or from it.
S3 = """
import os, sys
from pyarrow import fs
address = os.environ["AWS_ENDPOINT_URL"]
until_it_is_up = fs.AwsStandardS3RetryStrategy(12)
store = fs.S3FileSystem(
    endpoint_override=address, allow_bucket_creation=True, retry_strategy=until_it_is_up
)
store.create_dir("bucket")
source, target = (store if path.startswith("bucket") else None for path in sys.argv[1:])
fs.copy_files(*sys.argv[1:], source_filesystem=source, destination_filesystem=target)
"""


class Site:
    def __init__(self, network, folder):
        self.folder = folder
        self.store, *self.hosts = (network.add_host() for _ in range(4))
        network.variables = {
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{self.store.address}:8333",
            "AWS_EC2_METADATA_DISABLED": "true",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": "test",
        }
        # It takes its one user from the variables above.
        flags = f"-ip={self.store.address} -dir={DISK} {WEED_FLAGS}"
        self.store.spawn("sh", "-c", f"weed server -s3 {flags} 2> weed.log")
        orl.record("ALE/Pong-v5", folder / "pong", policy="pong-expert", steps=3000)
        self.store.run(sys.executable, "-c", S3, folder / "pong", "bucket/pong")
        self.store.run(sys.executable, *TRAIN, "--out", folder / "one")

    def assert_same_as_on_one_learner(self, run):
        (self.folder / run).mkdir()
        self.store.run(sys.executable, "-c", S3, f"bucket/{run}", self.folder / run)
        ours, expected = (saved_tensors(self.folder / each) for each in (run, "one"))
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-3)

    def torchrun(self, run):
        launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=3"]
        launch += [f"--master-addr={self.hosts[0].address}"]
        return [
            host.spawn(*launch, f"--node-rank={rank}", *TRAIN, "--out", f"s3://bucket/{run}")
            for rank, host in enumerate(self.hosts)
        ]

    def start_ray(self, host):
        head = self.hosts[0]
        role = f"--address={head.address}:6379"
        if host is head:
            role = "--head --include-dashboard=false --disable-usage-stats"
        flags = f"{role} --node-ip-address={host.address} --num-cpus=1 --block".split()
        node = host.spawn(*RAY, "start", *flags, "--object-store-memory=200000000")
        wait_for_line(node, "Ray runtime started")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if not hosts.are_possible():
        pytest.skip("needs network namespaces")
    network = hosts.Network()
    try:
        yield Site(network, tmp_path_factory.mktemp("site"))
    finally:
        network.close()


def test_under_torchrun_a_cut_link_ends_every_host_and_the_run_resumes_over_a_slow_one(site):
    launched = site.torchrun("torchrun")
    wait_for_line(launched[0], "step 10:")
    site.hosts[2].cut()
    for process in launched:
        assert "--resume goes on from the last checkpoint" in output_of(process, code=1)

    site.hosts[2].mend()
    site.hosts[1].slow_down("20mbit")
    first, *_ = map(output_of, site.torchrun("torchrun"))
    assert "step 10:" not in first and f"Step {STEPS} is saved" in first
    site.assert_same_as_on_one_learner("torchrun")


def test_under_ray_a_run_goes_on_when_a_host_that_was_cut_off_is_back(site):
    for host in site.hosts:
        site.start_ray(host)
    one_on_each_host = ["--num-learners=3", "--placement=STRICT_SPREAD"]
    run = site.hosts[0].spawn(sys.executable, *TRAIN, *one_on_each_host, "--out=s3://bucket/ray")
    wait_for_line(run, "step 10:")
    site.hosts[2].cut()
    wait_for_line(run, "Starting again from step")

    site.hosts[2].mend()
    site.hosts[1].slow_down("20mbit")
    site.start_ray(site.hosts[2])
    assert f"Step {STEPS} is saved" in output_of(run)
    site.assert_same_as_on_one_learner("ray")
