"""Moves actions and rewards that were stored a row away from the step that they belong to."""

from collections.abc import Mapping

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError

# How many rows after its step a value is stored.
OFFSETS = {"late": 1, "early": -1}
# The columns that move with each role.
MOVED = {
    "action": ("action", "action_prob", "action_logp"),
    "reward": ("reward", "unclipped_reward"),
}


def shifted(block: Episodes, shift: Mapping[str, str], keeps_steps: bool = False) -> Episodes:
    """`shift` says which roles are `late` or `early`.

    With a late one, an episode's last row is only its final observation. With an early action, the
    first row has none and is left out. A first reward that was stored before the episode is 0.
    `keeps_steps` leaves no row out, for a policy that is to act on each.
    """
    if not block.ordered:
        raise DataError(
            f"{block.place('action', 0)}: single transitions have no neighbour to move a value "
            "to. Leave out --shift (shift=)."
        )
    skipped = int(shift.get("action") == "early" and not keeps_steps)
    loses_last = "late" in shift.values() and not keeps_steps
    lengths = np.maximum(0, block.lengths - skipped - loses_last)
    has_final_obs = (block.has_final_obs | loses_last) & (lengths > 0)
    steps = cols.ranges(block.offsets[:-1] + skipped, lengths)
    first_steps = np.repeat(block.offsets[:-1], lengths)
    last_steps = np.repeat(block.offsets[1:] - 1, lengths)
    observations = cols.ranges(block.obs_offsets[:-1] + skipped, lengths + has_final_obs)

    offset_of = {name: OFFSETS[when] for role, when in shift.items() for name in MOVED[role]}
    columns = {}
    for name, column in block.columns.items():
        root = column_names.root(name)
        stored = steps + offset_of.get(root, 0)
        rows = observations if root == "obs" else stored.clip(first_steps, last_steps)
        is_unmoved = root not in offset_of and len(rows) == len(column)
        columns[name] = column if is_unmoved else cols.take(column, rows)
        if root in MOVED["reward"] and root in offset_of:
            columns[name][stored < first_steps] = 0
    return block.replace(
        columns=columns,
        lengths=lengths,
        has_final_obs=has_final_obs,
        first_step=block.first_step + skipped,
    )
