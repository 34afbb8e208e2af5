"""`inspect`: what a dataset holds, and what looks wrong in it."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.core import column_names, memory, page
from offline_rl.core.episode_arrays import ENTRY, computable
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError, muted, safe_to_show
from offline_rl.core.specs import Array, Spaces, Spec
from offline_rl.data import labels
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.schema import CORE_COLUMNS
from offline_rl.data.source import Source
from offline_rl.data.stats import MOST_COUNTED, DatasetStats
from offline_rl.data.storage.store import PathLike
from offline_rl.data.tables import roles


def inspect(
    data: Dataset,
    *,
    env: Any = None,
    report: PathLike | None = None,
    episode: int | Sequence[int] = (),
    memory_budget: int | str | None = None,
) -> dict[str, Any]:
    """Reads everything once, and gives counts, spaces, spreads, memory needs and `warnings`.

    Args:
        env: An id or a factory, whose action space the logged actions are checked against.
        report: An HTML file to write, with statistics, plots and a table of the episodes.
        episode: The positions of episodes to show there in full, with their cameras as video.
        memory_budget: The most that reading may take. The default is half of the machine's memory.
    """
    if report is not None:
        page.check_target(report)
    positions = np.ravel(episode).tolist()
    if positions and report is None:
        raise UserError("An episode is shown in the report. Add --report FILE.html (report=).")
    source = source_of(data)
    budget = memory.budget_bytes(memory_budget)
    source.budget = memory.Budget(budget)
    declared = source.spaces
    if env is not None:
        from offline_rl.envs import making

        with making.create(env) as made:
            declared = making.spaces_of(made)
    # Warnings go into the summary instead.
    with muted():
        specs = source.schema.specs
        count = functools.partial(_decode_and_count, declared, source.fill is not None)
        stats = DatasetStats.merge(source.map(count, source.request()), budget)
    summary = _summary(source, specs, stats, declared)
    if report is not None:
        from offline_rl.data.report.sections import write_report

        if any(not 0 <= position < stats.size.entries for position in positions):
            raise UserError(f"--episode (episode=) must be from 0 to {stats.size.entries - 1}.")
        with muted():
            shown = {position: data._block_of(position) for position in positions}
            write_report(report, source, stats, summary, shown)
    return summary


def _decode_and_count(spaces: Spaces, fills: bool, block: Episodes) -> DatasetStats:
    """Decodes every image too, so that a broken one is found before training meets it."""
    for name in block.specs:
        block.check_images(name)
    return DatasetStats.of(block, spaces, fills)


def _summary(
    source: Source, specs: Mapping[str, Spec], stats: DatasetStats, declared: Spaces
) -> dict[str, Any]:
    has_rewards = "reward" in specs
    has_reward_sum = has_rewards and "reward" not in stats.not_finite
    returns = stats.finite_returns
    ended = stats.total("terminated") + stats.total("truncated")
    # An extra column may well have gaps.
    findings = [stats.not_finite[name] for name in stats.not_finite if roles.has_role(name)]
    findings += stats.outside.values()
    questions = [safe_to_show(*each.as_warning()) for each in source.reading.questions]
    return {
        "format": source.format,
        "reading": source.reading.to_json(),
        "episodes": stats.episodes,
        "steps": stats.steps,
        "terminated": stats.total("terminated"),
        "truncated": stats.total("truncated"),
        "unfinished": stats.episodes - ended,
        "without_final_obs": stats.total("lacks_final_obs"),
        "time_ordered": stats.ordered,
        "reward_sum": float(returns.sum()) if has_reward_sum else None,
        "returns": _spread(returns) if has_rewards and len(returns) else None,
        "lengths": _spread(stats.table["length"]),
        "columns": {name: str(spec) for name, spec in specs.items()},
        "spaces": _spaces(specs, stats, declared),
        "memory_bytes": {"decoded": _decoded_bytes(specs, stats), "encoded": stats.size.nbytes},
        "skipped_records": source.warnings.skipped,
        "warnings": [*questions, *source.warnings.messages, *map(str, findings)],
    }


def _spaces(specs: Mapping[str, Spec], stats: DatasetStats, declared: Spaces) -> dict[str, str]:
    spaces = {
        name: str(declared.get(name, specs[name])) for name in column_names.under("obs", specs)
    }
    for name in column_names.under("action", stats.ranges):
        spec = specs[name]
        spaces[name] = str(declared.get(name) or stats.inferred_space(name, spec.shape, spec.dtype))
    for name in labels.labelled_columns(stats, specs, declared):
        if len(stats.counts.get(name, ())) <= MOST_COUNTED:
            spaces[name] = str(labels.fit([name], stats, specs)[name])
    return spaces


def _decoded_bytes(specs: Mapping[str, Spec], stats: DatasetStats) -> int:
    """What observations, actions and rewards take in memory, in the types that batches use."""
    row_bytes = sum(
        Spec(spec.shape, computable(spec.dtype).name).nbytes
        for name, spec in specs.items()
        if column_names.root(name) in CORE_COLUMNS
    )
    return stats.size.rows * row_bytes + stats.size.entries * ENTRY.itemsize


def _spread(values: Array) -> dict[str, float]:
    return {
        "mean": float(values.mean()),
        "std": float(values.std()),
        "min": float(values.min()),
        "median": float(np.median(values)),
        "max": float(values.max()),
    }
