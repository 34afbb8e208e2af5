"""The cheap checks that come before training: one pass, with no decoding."""

import functools

import numpy as np

from offline_rl.connectors.builtin.actions import ActionMask
from offline_rl.core import column_names
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, warn
from offline_rl.core.specs import Spaces
from offline_rl.data.source import Demand, Source
from offline_rl.data.stats import Survey
from offline_rl.loader.batch_plan import Recipe


def survey(source: Source, wanted: frozenset[str], spaces: Spaces, block_bytes: int) -> Survey:
    return Survey.merge(
        source.map(functools.partial(Survey.of, spaces=spaces), Demand(wanted, block_bytes))
    )


def refuse_bad_values(found: Survey, recipe: Recipe) -> None:
    for name, finding in found.not_finite.items():
        if column_names.root(name) in recipe.wanted:
            raise DataError(
                f"{finding} Repair the data, or leave such episodes out with --skip-bad "
                "(skip_bad=True)."
            )
    # Where episodes end matters only to an algorithm that uses rewards.
    for suspicion in found.suspicions(time_limits="reward" in recipe.wanted):
        warn(suspicion)


def refuse_masked_actions(source: Source, recipe: Recipe, spaces: Spaces, block_bytes: int) -> None:
    if "action_mask" not in recipe.outputs:
        return
    stage = recipe.chain.stages.get(recipe.outputs["action_mask"])
    if stage is None or isinstance(stage.connector, ActionMask):
        check = functools.partial(
            _check_block, stage.connector.column if stage else "action_mask", spaces
        )
        for _ in source.map(check, Demand(recipe.wanted, block_bytes)):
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
