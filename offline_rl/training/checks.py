"""The checks of the data that come before training. None of them decodes an image."""

import functools

import numpy as np

from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, warn
from offline_rl.core.specs import Spaces
from offline_rl.data.source import Source
from offline_rl.data.stats import DatasetStats
from offline_rl.data.suspicions import suspicions
from offline_rl.loader.batch_plan import BatchPlan


def stats_of(source: Source, plan: BatchPlan, spaces: Spaces) -> DatasetStats:
    request = source.request(plan.wanted | {"reward"})
    of_block = functools.partial(DatasetStats.of, spaces=spaces, fills=source.fill is not None)
    return DatasetStats.merge(source.map(of_block, request), request.budget)


def checked_stats(source: Source, plan: BatchPlan, spaces: Spaces) -> DatasetStats:
    """One pass over the plan's columns. It refuses values that are not finite."""
    stats = stats_of(source, plan, spaces)
    for name, finding in stats.not_finite.items():
        if column_names.root(name) in plan.wanted:
            fill = ""
            if column_names.root(name) == "obs" and source.fill is None:
                fill = "fill in missing values with --fill mean (fill='mean'), "
            raise DataError(
                f"{finding} Repair the data, {fill}or leave such episodes out with --skip-bad "
                "(skip_bad=True)."
            )
    # Where episodes end matters only to an algorithm that uses rewards.
    for message in suspicions(stats, time_limits="reward" in plan.wanted):
        warn(message)
    return stats


def refuse_masked_actions(source: Source, plan: BatchPlan, spaces: Spaces) -> None:
    """Checks that a stored mask allows every logged action. A computed mask is not checked."""
    if "action_mask" not in plan.outputs:
        return
    stage = plan.chain.stages.get(plan.outputs["action_mask"])
    if stage is not None and not isinstance(stage.connector, ActionMask):
        return
    column = stage.connector.column if stage else "action_mask"
    check = functools.partial(_check_mask, column, spaces)
    for _ in source.map(check, source.request(plan.wanted)):
        pass


def _check_mask(column: str, spaces: Spaces, block: Episodes) -> None:
    if column not in block.columns:
        return
    mask = cols.unpacked(block.columns[column])
    if column_names.root(column) == "obs":
        mask = mask[block.obs_rows]
    steps = np.arange(block.steps)
    # The mask lists the choices of each discrete component in turn.
    first_choice = 0
    for name, space in spaces.items():
        if not space.discrete:
            continue
        components = block.columns[name].reshape(block.steps, -1).T.astype(np.int64)
        lows, highs = np.array(space.bounds, np.int64)
        for taken, low, high in zip(components, lows, highs, strict=True):
            forbidden = mask[steps, first_choice + taken - low] == 0
            if forbidden.any():
                raise DataError(
                    f"{block.place(name, int(forbidden.argmax()))}: '{column}' forbids the action "
                    "that was taken. A mask must be nonzero for the allowed actions."
                )
            first_choice += high - low + 1
