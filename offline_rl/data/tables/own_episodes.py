"""An `Episode` that a user's code has made, as a block."""

import numpy as np

from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import MalformedError
from offline_rl.data.tables import scalars, values


def as_block(episode: Episode) -> Episodes:
    """Unlike `Episodes.from_episode`, this keeps encoded images and text as Arrow columns."""
    named = {**episode.extras, "obs": episode.obs, "action": episode.actions}
    if episode.rewards is not None:
        named["reward"] = np.asarray(episode.rewards)
    columns: Columns = {}
    for name, rows in named.items():
        try:
            columns |= values.to_columns(name, rows)
            if name == "reward":
                columns[name] = scalars.to_scalars(columns[name])
        except MalformedError as error:
            raise MalformedError(f"'{name}': {error}") from error
    terminated = bool(episode.terminated)
    truncated = bool(episode.truncated)
    return Episodes.single(columns, episode.id, terminated, truncated, episode.first_step)
