"""IQL on a business's CSV file: dates, text, missing values. Earns 1.5 times the log's margin."""

import argparse
import sys
from pathlib import Path

import common
import numpy as np
import onnxruntime
import retention

import offline_rl as orl

FEATURES = ["plan", "channel", "hours_used", "rating"]
COLUMNS = {
    "episode_id": "customer",
    "obs": FEATURES,
    "action": "offer",
    "reward": "margin",
    "terminated": "left",
}
TEST_CUSTOMERS = 2000


def main(flags: argparse.Namespace) -> float:
    log = Path(flags.out, "customers.csv")
    # A customer stays for about five months.
    retention.write_log(log, flags.record_steps // 5, flags.seed)
    data = orl.read(flags.data or log, columns=COLUMNS, fill="mean", engine=flags.engine)
    algorithm = orl.IQL(decay_steps=flags.steps)
    model = orl.Model(hidden=(64, 64))
    run = Path(flags.out, "run")
    policy = orl.train(
        algorithm, data, model=model, steps=flags.steps, seed=flags.seed, out=run
    ).policy

    # New customers, whom the log does not have.
    seed = flags.seed + 1
    logged = retention.margin_a_customer(retention.random_manager(seed), TEST_CUSTOMERS, seed)
    earned = retention.margin_a_customer(policy.act, TEST_CUSTOMERS, seed)
    print(f"IQL scores a margin of {earned:.1f} a customer. The logged manager's is {logged:.1f}.")
    check_export(policy, Path(flags.out, "policy.onnx"), seed)
    return earned / logged


def check_export(policy: orl.Policy, file: Path, seed: int) -> None:
    orl.export(policy, file)
    rows = list(retention.simulate(policy.act, TEST_CUSTOMERS, seed))
    inputs = {
        "obs/plan": np.array([row["plan"] for row in rows]),
        "obs/channel": np.array([row["channel"] for row in rows]),
        "obs/hours_used": np.array([row["hours_used"] for row in rows], np.float32),
        "obs/rating": np.array([row["rating"] for row in rows], np.float32),
    }
    (offers,) = onnxruntime.InferenceSession(file).run(None, inputs)
    same = sum(offer == row["offer"] for offer, row in zip(offers, rows, strict=True))
    print(f"{file} makes the same offer in {same:,} of {len(rows):,} cases.")
    if same != len(rows):
        sys.exit("The exported policy differs.")


if __name__ == "__main__":
    common.run(
        main, common.parser(__doc__, steps=1500, record_steps=50_000).parse_args(), score=1.5
    )
