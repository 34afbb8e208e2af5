"""RL Unplugged's control suite, locomotion and real-world shards: T+1 rows a record."""

import math
from collections.abc import Iterator

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import MalformedError
from offline_rl.core.specs import Array
from offline_rl.data.containers import tf_example

_LAST_STEP = 2


def holds_episode(features: tf_example.Features) -> bool:
    return all(name in features for name in ("action", "reward", "discount", "step_type"))


def is_real_world(features: tf_example.Features) -> bool:
    return any(name.startswith("observation:") for name in features)


def to_episode(features: tf_example.Features, number: int) -> Episodes:
    """Row t has the reward that led to observation t. In real-world shards, the action too."""
    discounts, step_types = (tf_example.column(features, n) for n in ("discount", "step_type"))
    rows = len(discounts)
    if rows < 2:
        raise MalformedError(
            "expected two or more rows in 'discount'. Single time steps with a 'step_type' do not "
            "say which action their reward follows; align them with a to_steps function"
        )
    # The control suite's other shards hold pairs of steps, with the reward beside the action.
    is_pair = rows == 2 and not np.isnan(discounts[0]) and not is_real_world(features)
    outcome = slice(0, 1) if is_pair else slice(1, None)
    known = rows - (tf_example.FINAL_OBS_KNOWN in features)
    actions = _rows(features, "action", rows)
    columns: dict[str, Column] = {
        "action": actions[1:] if is_real_world(features) else actions[:-1],
        "reward": tf_example.column(features, "reward")[outcome],
    }
    if actions.dtype.kind == "i" and actions.shape[1:] == (1,):
        columns["action"] = columns["action"][:, 0]
    if "action_logp" in features:
        columns["action_logp"] = tf_example.column(features, "action_logp")[:-1]
    for name in sorted(features):
        path = name.replace(":", "/")
        if column_names.root(path) == "observation" and (found := _rows(features, name, rows)).size:
            columns["obs" + path.removeprefix("observation")] = found[:known]
    id_ = number - 1
    if "episode_id" in features:
        id_ = int(tf_example.column(features, "episode_id")[0])
    terminated = bool(discounts[outcome][-1] == 0)
    episode = Episodes.single(columns, id_, terminated, bool(step_types[-1] == _LAST_STEP))
    return episode.replace(ordered=not is_pair)


def _rows(features: tf_example.Features, name: str, rows: int) -> Array:
    """Shapes are not stored. A camera is raw bytes of square RGB frames."""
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
    steps = episode.steps
    features = {}
    for name, spec in episode.specs.items():
        if column_names.root(name) == "obs" and spec.encoding in (None, "image"):
            rows = episode.decoded(name)[
                np.minimum(np.arange(steps + 1), episode.obs_offsets[1] - 1)
            ]
            is_camera = spec.dtype == "uint8" and spec.shape == (*spec.shape[:1] * 2, 3)
            features["observation" + name.removeprefix("obs")] = (
                [rows.tobytes()] if is_camera else rows
            )
    for name in {"action", "action_logp"} & set(episode.columns):
        features[name] = np.concatenate(
            [episode.columns[name], np.zeros_like(episode.columns[name][:1])]
        )
    ended = episode.terminated[0] or episode.truncated[0]
    yield tf_example.serialize(
        {
            **features,
            "reward": np.append(np.nan, episode.columns.get("reward", np.zeros(steps))),
            "discount": np.array([np.nan, *[1] * (steps - 1), not episode.terminated[0]]),
            "step_type": np.array([0, *[1] * (steps - 1), _LAST_STEP if ended else 1], np.float32),
            "episode_id": id_,
            "timestamp": 0,
            **({} if episode.has_final_obs[0] else {tf_example.FINAL_OBS_KNOWN: 0}),
        }
    )
