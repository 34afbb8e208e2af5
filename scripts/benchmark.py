"""Runs us and the peers in turns, on the same files and cores. See docs/benchmarks.md."""

import argparse
import dataclasses
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).with_name("benchmarks")))

import data
import peers


@dataclasses.dataclass(frozen=True)
class Entry:
    library: str
    function: str
    files: Callable[[int], Path]
    options: tuple[str, ...] = ()
    label: str | None = None

    def __str__(self) -> str:
        return self.label or self.library


@dataclasses.dataclass(frozen=True)
class Row:
    target: float
    steps: int
    ours: Entry
    against: list[Entry]
    # Other settings of ours, which are shown and do not count.
    beside: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    # What the target is for: `rate`, by wall time, or `cpu_rate`.
    measure: str = "rate"


def us(
    function: str, files: Callable[[int], Path], *options: str, label: str | None = None
) -> Entry:
    return Entry("offline_rl", function, files, options, label)


PONG, ARRAYS, ROWS = data.PONG_STEPS, data.pong_arrays, data.cartpole_rows
CSV, JSON_LINES = data.cartpole_csv, data.cartpole_json_lines
SMALL, CAMERAS = data.small_files, data.two_cameras
CONTROL = data.control_arrays
BF16 = {"bf16": ("bf16",)}
TF_TRANSITIONS = Entry("tensorflow", "transition_shards", data.transition_shards)
TF_EPISODES = Entry("tensorflow", "episode_shards", data.episode_shards)
TABLE = {
    "transition_shards": Row(2.5, PONG, us("shards", data.transition_shards), [TF_TRANSITIONS]),
    "transition_shards_ray": Row(
        1.5,
        PONG,
        us("shards", data.transition_shards, "ray"),
        [TF_TRANSITIONS],
        {"decoding in tasks": ("ray", "tasks")},
    ),
    "cluster_path": Row(2, PONG, us("cluster_path", data.transition_shards), [TF_TRANSITIONS]),
    "episode_shards": Row(3, PONG, us("shards", data.episode_shards), [TF_EPISODES]),
    "prepared_stacks": Row(10, PONG, us("prepared_stacks", data.episode_shards), [TF_EPISODES]),
    "stacks": Row(
        5,
        PONG,
        us("stacks", ARRAYS),
        [Entry(peer, "stacks", ARRAYS) for peer in ("torchrl", "d3rlpy")],
    ),
    "sequences": Row(
        3,
        200_000,
        us("sequences", data.cartpole_arrays),
        [Entry("torchrl", "sequences", data.cartpole_arrays)],
    ),
    "step_rows": Row(50, 2_000_000, us("step_rows", ROWS), [Entry("rllib", "step_rows", ROWS)]),
    "csv": Row(0.4, 2_000_000, us("episodes", CSV), [Entry("pyarrow", "csv", CSV)]),
    "json_lines": Row(
        0.4, 2_000_000, us("episodes", JSON_LINES), [Entry("pyarrow", "json_lines", JSON_LINES)]
    ),
    "small_files": Row(
        0.5, 2_000_000, us("step_rows", SMALL), [Entry("pyarrow", "small_files", SMALL)]
    ),
    "lerobot": Row(
        50,
        25_650,
        us("lerobot", data.pusht),
        [Entry("lerobot", "lerobot", data.pusht)],
        measure="cpu_rate",
    ),
    "cameras": Row(
        20, 9000, us("cameras", CAMERAS), [Entry("lerobot", "cameras", CAMERAS)], measure="cpu_rate"
    ),
    "camera_prepare": Row(
        0.7, 9000, us("camera_prepare", CAMERAS), [Entry("pyav", "camera_prepare", CAMERAS)]
    ),
    "pong_rllib": Row(
        3,
        PONG,
        us("pong_streaming", data.pong_parquet, "fp32"),
        [Entry("rllib", "pong", data.pong_parquet)],
        BF16,
    ),
    "pong_d3rlpy": Row(
        2.5, PONG, us("pong_resident", ARRAYS, "fp32"), [Entry("d3rlpy", "pong", ARRAYS)], BF16
    ),
    "pong_bare": Row(
        0.93, PONG, us("pong_resident", ARRAYS), [us("pong_bare", ARRAYS, label="bare step")]
    ),
    "pong_example": Row(
        0.93,
        PONG,
        us("pong_example", data.episode_shards),
        [us("pong_example_bare", data.episode_shards, label="bare step")],
    ),
    "cartpole": Row(
        1.5,
        200_000,
        us("cartpole", ROWS),
        [Entry("rllib", "cartpole", ROWS), Entry("d3rlpy", "cartpole", data.cartpole_arrays)],
    ),
    "iql_update": Row(1, 200_000, us("iql", CONTROL), [Entry("jax", "iql", CONTROL)]),
    "iql_d3rlpy": Row(2.5, 200_000, us("iql", CONTROL), [Entry("d3rlpy", "iql", CONTROL)]),
    "busy": Row(
        0.9,
        PONG,
        us("busy", ARRAYS, "pong"),
        [us("busy", ARRAYS, "pong", "one", label="one thread")],
    ),
    "busy_iql": Row(
        0.9,
        200_000,
        us("busy", CONTROL, "iql"),
        [us("busy", CONTROL, "iql", "one", label="one thread")],
    ),
    "first_update": Row(
        6, 200_000, us("first_update", ROWS), [Entry("rllib", "first_update", ROWS)]
    ),
    "restart": Row(
        0.8,
        10 * PONG,
        us("restart", data.repeated_shards),
        [us("restart", lambda steps: data.episode_shards(2000), label="2,000 steps")],
    ),
}


def measure(rows: dict[str, Row], repeats: int, shrink: int) -> dict[str, Any]:
    """A contestant that several rows share runs once in each turn."""
    import torch

    from offline_rl.training.devices import uses_bf16

    bf16 = uses_bf16("auto", torch.device("cpu"), has_pictures=True)
    entries = {}
    for name, row in rows.items():
        beside = {
            label: dataclasses.replace(row.ours, options=options)
            for label, options in row.beside.items()
            if bf16 or label not in BF16
        }
        named = {"ours": row.ours, **beside, **{str(entry): entry for entry in row.against}}
        entries[name] = {label: (entry, row.steps // shrink) for label, entry in named.items()}
    runs: dict[tuple[Entry, int], list[Any]] = {
        key: [] for own in entries.values() for key in own.values()
    }
    for turn in range(repeats):
        for (entry, steps), results in runs.items():
            results.append(
                peers.run(entry.library, entry.function, entry.files(steps), *entry.options)
            )
            pixels = set(results[-1].pop("pixels", ()))
            checksums = data.pusht_checksums if entry.files is data.pusht else data.stack_checksums
            if pixels and not pixels <= checksums(steps):
                sys.exit(
                    f"{entry.library} gives other pixels than the data has, in {entry.function}."
                )
            print(
                f"turn {turn + 1}: {entry.library} {entry.function}",
                *entry.options,
                results[-1],
                file=sys.stderr,
            )
    return {name: {label: runs[key] for label, key in own.items()} for name, own in entries.items()}


def ratio(name: str, row: dict[str, Any], measure: str | None = None) -> float:
    measure = measure or TABLE[name].measure
    medians = {
        label: statistics.median(run[measure] for run in runs) for label, runs in row.items()
    }
    return medians["ours"] / max(medians[str(entry)] for entry in TABLE[name].against)


def markdown(measured: dict[str, Any], shrink: int) -> str:
    def figure(runs: list[Any]) -> str:
        rates = sorted(run["rate"] for run in runs)
        median = statistics.median(rates)
        if "cpu_rate" in runs[0]:
            middle, low, high = (f"{float(f'{r:.3g}'):,.0f}" for r in (median, rates[0], rates[-1]))
        else:
            middle, low, high = f"{1 / median:.1f} s", f"{1 / rates[-1]:.1f}", f"{1 / rates[0]:.1f}"
        return f"{middle} ({low} to {high})" if len(runs) > 1 else middle

    lines = ["| Row | Steps | Ours | Against | Ratio | By CPU time | Target |", "|---" * 7 + "|"]
    for name, row in measured.items():
        beside = [f"{label} {figure(row[label])}" for label in TABLE[name].beside if label in row]
        ours = "; ".join([figure(row["ours"]), *beside])
        against = "; ".join(f"{entry} {figure(row[str(entry)])}" for entry in TABLE[name].against)
        by_cpu = f"{ratio(name, row, 'cpu_rate'):.3g}x" if "cpu_rate" in row["ours"][0] else ""
        target = f"{TABLE[name].target:g}x" + ", missed" * (ratio(name, row) < TABLE[name].target)
        cells = (
            f"`{name}`",
            f"{TABLE[name].steps // shrink:,}",
            ours,
            against,
            f"{ratio(name, row, 'rate'):.3g}x",
            by_cpu,
            target,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(ratios: dict[str, float], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 1.1 + 0.3 * len(ratios)), layout="constrained")
    axes, names = figure.subplots(), list(ratios)[::-1]
    axes.axvline(1, color="0.6", linewidth=1)
    axes.plot([TABLE[name].target for name in names], names, "k|", markersize=13, label="target")
    axes.plot([ratios[name] for name in names], names, "o", label="measured")
    for name in names:
        axes.annotate(
            f"{ratios[name]:.3g}x",
            (max(ratios[name], TABLE[name].target), name),
            (8, -3),
            textcoords="offset points",
        )
    axes.set(
        xscale="log",
        xlabel="our speed over the fastest other contestant's",
        xlim=(0.6 * min(1, *ratios.values()), 2.5 * max(50, *ratios.values())),
    )
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.legend(loc="lower right")
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", action="append", choices=TABLE, metavar="NAME", help=", ".join(TABLE)
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--shrink", type=int, default=1, metavar="N", help="use an N-th of the data"
    )
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--chart", metavar="FILE.png")
    parser.add_argument(
        "--mode", choices=["peers", "scaling", "memory", "large", "gpu"], default="peers"
    )
    flags = parser.parse_args()
    if flags.mode != "peers":
        print(
            json.dumps(__import__(f"mode_{flags.mode}").measure(), indent=None if flags.json else 1)
        )
        return
    measured = measure(
        {name: TABLE[name] for name in flags.only or TABLE}, flags.repeats, flags.shrink
    )
    ratios = {name: ratio(name, row) for name, row in measured.items()}
    print(markdown(measured, flags.shrink), file=sys.stderr if flags.json else sys.stdout)
    if flags.json:
        print(json.dumps({"ratios": ratios, "runs": measured}))
    if flags.chart:
        chart(ratios, flags.chart)


if __name__ == "__main__":
    main()
