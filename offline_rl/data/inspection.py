"""`inspect`: what a dataset holds, and what looks wrong in it."""

import functools
import warnings
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episode_arrays import ENTRY, computable
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import OfflineRLWarning
from offline_rl.core.specs import Array, Spaces
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.data.storage.files import PathLike

_DECODED_AT_ONCE = 512


def inspect(data: Dataset, *, env: Any = None, report: PathLike | None = None) -> dict[str, Any]:
    """Reads everything once, and gives counts, spaces, spreads, memory needs and `warnings`.

    Args:
        env: An id or a factory, whose action space the logged actions are checked against.
        report: An HTML file to write, with plots and sample frames.
    """
    source = source_of(data)
    declared = source.spaces
    if env is not None:
        from offline_rl.envs import making

        with making.create(env) as made:
            declared = making.spaces_of(made)
    with warnings.catch_warnings(action="ignore", category=OfflineRLWarning):
        specs = source.schema.specs
        dataset_stats = DatasetStats.merge(source.map(functools.partial(_survey, declared)))
    has_rewards = "reward" in specs
    returns = dataset_stats.table["return"][np.isfinite(dataset_stats.table["return"])]
    action_spaces = {
        name: declared.get(name)
        or dataset_stats.inferred_space(name, specs[name].shape, specs[name].dtype)
        for name in column_names.under("action", dataset_stats.ranges)
    }
    used = [
        spec
        for name, spec in specs.items()
        if column_names.root(name) in ("obs", "action", "reward")
    ]
    row_bytes = sum(
        spec.nbytes // np.dtype(spec.dtype).itemsize * computable(spec.dtype).itemsize
        for spec in used
    )
    summary = {
        "format": source.format,
        "episodes": dataset_stats.episodes,
        "steps": dataset_stats.steps,
        "terminated": dataset_stats.total("terminated"),
        "truncated": dataset_stats.total("truncated"),
        "unfinished": dataset_stats.episodes
        - dataset_stats.total("terminated")
        - dataset_stats.total("truncated"),
        "without_final_obs": dataset_stats.total("lacks_final_obs"),
        "time_ordered": dataset_stats.ordered,
        "reward_sum": float(returns.sum())
        if has_rewards and "reward" not in dataset_stats.not_finite
        else None,
        "returns": _spread(returns) if has_rewards and len(returns) else None,
        "lengths": _spread(dataset_stats.table["length"]),
        "columns": {name: str(spec) for name, spec in specs.items()},
        "spaces": {n: str(declared.get(n, specs[n])) for n in column_names.under("obs", specs)}
        | {n: str(s) for n, s in action_spaces.items()},
        "memory_bytes": {
            "decoded": dataset_stats.size.rows * row_bytes
            + dataset_stats.size.entries * ENTRY.itemsize,
            "encoded": dataset_stats.size.nbytes,
        },
        "skipped_records": source.skipped,
        "warnings": _warnings(source, dataset_stats),
    }
    if report is not None:
        from offline_rl.data.report import write_report

        write_report(report, source, dataset_stats, summary)
    return summary


def _survey(spaces: Spaces, block: Episodes) -> DatasetStats:
    """Decodes every image too, so that a broken one is found before training meets it."""
    for name in (name for name, spec in block.specs.items() if spec.encoding == "image"):
        block.check_images(name, _DECODED_AT_ONCE)
    return DatasetStats.of(block, spaces)


def _spread(values: Array) -> dict[str, float]:
    statistics = {"mean": np.mean, "std": np.std, "min": np.min, "median": np.median, "max": np.max}
    return {name: float(statistic(values)) for name, statistic in statistics.items()}  # type: ignore[operator]


def _warnings(source: Source, dataset_stats: DatasetStats) -> list[str]:
    skips = [note.message for note in source.notes.values() if note.skipped]
    found = [f"Skipped {source.skipped} bad records. The first: {skips[0]}."] if skips else []
    found += [note.message for note in source.notes.values() if not note.skipped]
    found += map(str, [*dataset_stats.not_finite.values(), *dataset_stats.outside.values()])
    return found + dataset_stats.suspicions()
