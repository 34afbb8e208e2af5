"""RL Unplugged's control suite, locomotion and real-world shards: T+1 rows a record."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import MalformedError, UserError
from offline_rl.core.specs import Array
from offline_rl.data.formats.tfrecord import tf_example
from offline_rl.data.reading import Reading

# dm_env's step types.
_FIRST_STEP, _MID_STEP, _LAST_STEP = 0, 1, 2
READING = Reading.of_episodes(
    "with its record", obs="observation", action="action", reward="reward"
)


def holds_episode(features: tf_example.Features) -> bool:
    return all(name in features for name in ("action", "reward", "discount", "step_type"))


def is_real_world(features: tf_example.Features) -> bool:
    return any(name.startswith("observation:") for name in features)


def to_episode(features: tf_example.Features, number: int) -> Episodes:
    """Row t has the reward that led to observation t. In real-world shards, the action too."""
    discounts = tf_example.column(features, "discount")
    step_types = tf_example.column(features, "step_type")
    rows = len(discounts)
    if rows < 2:
        raise MalformedError(
            "expected two or more rows in 'discount'. Single time steps with a 'step_type' do not "
            "say which action their reward follows; align them with a to_steps function"
        )
    # The other shards hold windows of 2 or 40 rows, with each reward beside its action.
    may_be_window = not np.isnan(discounts[0]) and not is_real_world(features)
    is_window = may_be_window and (rows == 2 or "episode_id" not in features)
    steps = _steps_in_window(discounts, step_types) if is_window else rows - 1
    outcome = slice(0, steps) if is_window else slice(1, None)
    known_rows = steps if tf_example.FINAL_OBS_KNOWN in features else steps + 1
    actions = _rows(features, "action", rows)
    columns: dict[str, Column] = {
        "action": actions[1:] if is_real_world(features) else actions[:steps],
        "reward": tf_example.column(features, "reward")[outcome],
    }
    if actions.dtype.kind == "i" and actions.shape[1:] == (1,):
        columns["action"] = columns["action"][:, 0]
    if "action_logp" in features:
        columns["action_logp"] = tf_example.column(features, "action_logp")[:steps]
    for name in sorted(features):
        path = name.replace(":", "/")
        if column_names.root(path) == "observation":
            part = _rows(features, name, rows)
            if part.size:
                columns["obs" + path.removeprefix("observation")] = part[:known_rows]
    id_ = number - 1
    if "episode_id" in features:
        id_ = int(tf_example.column(features, "episode_id")[0])
    terminated = bool(discounts[outcome][-1] == 0)
    episode = Episodes.single(columns, id_, terminated, bool(step_types[steps] == _LAST_STEP))
    return episode.replace(ordered=not is_window or rows > 2)


def _steps_in_window(discounts: Array, step_types: Array) -> int:
    """The number of real steps in a window. Whatever follows the episode's end is padding."""
    ends = np.flatnonzero((discounts[:-1] == 0) | (step_types[1:] == _LAST_STEP))
    return int(ends[0]) + 1 if len(ends) else len(discounts) - 1


def _rows(features: tf_example.Features, name: str, rows: int) -> Array:
    """A feature cut into rows. No shape is stored, and a camera is raw square RGB frames."""
    flat = tf_example.column(features, name)
    shape: tuple[int, ...] = (len(flat) // rows,)
    if not isinstance(flat, np.ndarray):
        flat = np.frombuffer(b"".join(flat.to_pylist()), np.uint8)
        side = math.isqrt(len(flat) // (3 * rows))
        shape = (side, side, 3)
    if len(flat) != rows * math.prod(shape):
        raise MalformedError(f"the {len(flat)} values of '{name}' do not make {rows} equal rows")
    return flat.reshape(rows, *shape)


def records(episode: Episodes, id_: int) -> Iterator[bytes]:
    """The episode as one record, whose first row has no reward and whose last has no action."""
    features: dict[str, Any] = _observation_features(episode)
    for name in ("action", "action_logp"):
        if name in episode.columns:
            column = episode.columns[name]
            features[name] = np.concatenate([column, np.zeros_like(column[:1])])
    middle_rows = episode.steps - 1
    last_type = _LAST_STEP if episode.terminated[0] or episode.truncated[0] else _MID_STEP
    step_types = [_FIRST_STEP] + [_MID_STEP] * middle_rows + [last_type]
    last_discount = 0.0 if episode.terminated[0] else 1.0
    features["reward"] = np.append(np.nan, episode.columns.get("reward", np.zeros(episode.steps)))
    features["discount"] = np.array([np.nan] + [1.0] * middle_rows + [last_discount])
    features["step_type"] = np.array(step_types, np.float32)
    features["episode_id"] = id_
    features["timestamp"] = 0
    if not episode.has_final_obs[0]:
        features[tf_example.FINAL_OBS_KNOWN] = 0
    yield tf_example.serialize(features)


def _observation_features(episode: Episodes) -> dict[str, Any]:
    """T+1 rows of each part. Where the final observation is not known, the last is repeated."""
    rows = np.minimum(np.arange(episode.steps + 1), episode.obs_offsets[1] - 1)
    features = {}
    for name in column_names.under("obs", episode.specs):
        spec = episode.specs[name]
        if spec.encoding in (None, "image"):
            values = episode.decoded(name)[rows]
            is_square_rgb = len(spec.shape) == 3 and spec.shape[1:] == (spec.shape[0], 3)
            is_camera = is_square_rgb and spec.dtype == "uint8"
            if spec.dtype == "uint8" and spec.is_picture and not is_camera:
                raise UserError(
                    f"'{name}' is {spec}, and this layout holds only square RGB pictures. Write "
                    "parquet."
                )
            key = "observation" + name.removeprefix("obs")
            features[key] = [values.tobytes()] if is_camera else values
    return features
