"""Moves columns that were stored a step away from the step that they belong to."""

import numpy as np

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError


def shift_rewards(block: Episodes) -> Episodes:
    """Moves rewards that were stored one step early to the action that earned them."""
    if not block.ordered:
        raise DataError(
            f"{block.place('action', 0)}: single transitions have no next step to move a reward "
            "to. Leave out --shift-rewards."
        )
    columns = dict(block.columns)
    for name in {"reward", "unclipped_reward"} & set(columns):
        columns[name] = np.roll(columns[name], 1)
        columns[name][block.offsets[:-1]] = 0
    return block.replace(columns=columns)
