"""`RecordedEpisode`: the rows of the episode that is being played."""

import collections
from collections.abc import Mapping
from typing import Any

import imagecodecs
import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array, Spaces
from offline_rl.recording.players import Decision

# An endless episode is cut here, so that memory stays bounded.
LONGEST_EPISODE = 100_000


class RecordedEpisode:
    """Collects copies of an episode's values step by step, with pictures encoded as PNG."""

    def __init__(self, observation_spaces: Spaces, first_obs: Any) -> None:
        self.steps = 0
        self._spaces = observation_spaces
        self._rows: dict[str, list[Any]] = collections.defaultdict(list)
        self._add_observation(first_obs)

    def add_decision(self, decision: Decision, info: Mapping[str, Any]) -> None:
        """Call it before the environment's step, which may change the action mask in place."""
        extras = {"action_logp": decision.log_prob, "action_mask": info.get("action_mask")}
        for name, value in (decision.action | extras).items():
            if value is not None:
                self._rows[name].append(np.array(value))

    def add_outcome(self, obs: Any, reward: float) -> None:
        self._add_observation(obs)
        self._rows["reward"].append(reward)
        self.steps += 1

    def finished(self, number: int, terminated: bool) -> Episodes:
        columns: Columns = {}
        for name, rows in self._rows.items():
            if isinstance(rows[0], bytes):
                columns[name] = pa.array(rows, pa.large_binary())
            elif isinstance(rows[0], str):
                columns[name] = pa.array(rows, pa.large_string())
            else:
                columns[name] = np.array(rows)
        return Episodes.single(columns, number, terminated, truncated=not terminated)

    def _add_observation(self, obs: Any) -> None:
        for name, value in column_names.flatten("obs", obs).items():
            if isinstance(value, str):
                self._rows[name].append(value)
            elif name in self._spaces:
                array = np.array(value, self._spaces[name].dtype)
                row = imagecodecs.png_encode(array) if _fits_png(array) else array
                self._rows[name].append(row)


def _fits_png(array: Array) -> bool:
    is_grey = array.ndim == 2
    is_rgb = array.ndim == 3 and array.shape[2] == 3
    return array.dtype == np.uint8 and (is_grey or is_rgb) and min(array.shape[:2]) >= 32
