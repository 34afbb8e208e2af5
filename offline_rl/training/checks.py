"""The cheap checks that come before training: one pass, with no decoding."""

import functools

import numpy as np

from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, warn
from offline_rl.core.specs import Spaces
from offline_rl.data.source import ReadRequest, Source
from offline_rl.data.stats import DatasetStats
from offline_rl.loader.batch_plan import BatchPlan


def dataset_stats(
    source: Source, wanted: frozenset[str], spaces: Spaces, block_bytes: int
) -> DatasetStats:
    return DatasetStats.merge(
        source.map(
            functools.partial(DatasetStats.of, spaces=spaces), ReadRequest(wanted, block_bytes)
        )
    )


def refuse_bad_values(found: DatasetStats, batch_plan: BatchPlan) -> None:
    for name, finding in found.not_finite.items():
        if column_names.root(name) in batch_plan.wanted:
            raise DataError(
                f"{finding} Repair the data, or leave such episodes out with --skip-bad "
                "(skip_bad=True)."
            )
    # Where episodes end matters only to an algorithm that uses rewards.
    for suspicion in found.suspicions(time_limits="reward" in batch_plan.wanted):
        warn(suspicion)


def refuse_masked_actions(
    source: Source, batch_plan: BatchPlan, spaces: Spaces, block_bytes: int
) -> None:
    if "action_mask" not in batch_plan.outputs:
        return
    stage = batch_plan.chain.stages.get(batch_plan.outputs["action_mask"])
    if stage is None or isinstance(stage.connector, ActionMask):
        check = functools.partial(
            _check_block, stage.connector.column if stage else "action_mask", spaces
        )
        for _ in source.map(check, ReadRequest(batch_plan.wanted, block_bytes)):
            pass


def _check_block(column: str, spaces: Spaces, block: Episodes) -> None:
    if column not in block.columns:
        return
    mask = block.columns[column][
        block.obs_rows if column_names.root(column) == "obs" else slice(None)
    ]
    start = 0
    for name, space in spaces.items():
        low, high = (bound.astype(np.int64) for bound in space.bounds)
        for part, taken in enumerate(
            block.columns[name].reshape(block.steps, -1).T if space.discrete else ()
        ):
            forbidden = (
                mask[np.arange(block.steps), start + taken.astype(np.int64) - low[part]] == 0
            )
            if forbidden.any():
                raise DataError(
                    f"{block.place(name, int(forbidden.argmax()))}: '{column}' forbids the action "
                    "that was taken. A mask must be nonzero for the allowed actions."
                )
            start += high[part] - low[part] + 1
