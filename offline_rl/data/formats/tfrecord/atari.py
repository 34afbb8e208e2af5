"""RL Unplugged's two Atari layouts: shuffled transitions, and whole episodes."""

from collections.abc import Iterator

import numpy as np

from offline_rl.core import images
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, parsing, skip_or_raise
from offline_rl.data.blocks import HAS_NEXT, Block, ReadWarning, origin
from offline_rl.data.formats.tfrecord import framing, tf_example
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables.fragments import fragments

STACK = 4
TRANSITIONS_READING = Reading.of_episodes("where 'd_t' is 0", obs="o_t", action="a_t", reward="r_t")
EPISODES_READING = Reading.of_episodes(
    "with its record", obs="observations", action="actions", reward="clipped_rewards"
)
# What a transition may have besides `o_t`, `a_t` and `d_t`, by our names.
_FLOATS = {"reward": "r_t", "episode_return": "episode_return", "action_logp": "action_logp"}
_INTEGERS = {"episode_id": "episode_id", "a_tp1": "a_tp1"}
_EPISODE_SERIES = {
    "observations": "obs",
    "actions": "action",
    "clipped_rewards": "reward",
    "unclipped_rewards": "unclipped_reward",
    "action_logp": "action_logp",
}


def holds_transition(features: tf_example.Features) -> bool:
    return all(name in features for name in ("o_t", "a_t", "d_t"))


def holds_episode(features: tf_example.Features) -> bool:
    """A table of steps may have the same names, but its reward is not `clipped_rewards`."""
    if not all(name in features for name in ("observations", "actions", "discounts")):
        return False
    has_frames = features["observations"].WhichOneof("kind") == "bytes_list"
    return has_frames and "reward" not in features and "rewards" not in features


def read_transitions(file: File, options: ReadOptions) -> Iterator[Block]:
    label = f"{file.name}, record"
    for batch in framing.batched(framing.payloads(file, options), options.block_bytes):
        if isinstance(batch, ReadWarning):
            yield batch
            continue
        try:
            yield _transitions(batch, label, options)
        except BadRecordError:
            # Records are parsed many at a time. Going again one by one finds the bad ones.
            for number, payload in batch.items():
                try:
                    yield _transitions({number: payload}, label, options)
                except BadRecordError as error:
                    yield skip_or_raise(error, options)


def _transitions(payloads: dict[int, bytes], label: str, options: ReadOptions) -> Episodes:
    from offline_rl.data.formats.tfrecord.example_rows import ExampleRows

    expected = f"a transition with {STACK} frames in 'o_t' and one value each in 'a_t' and 'd_t'"
    with parsing(f"{label} {min(payloads)}", expected):
        rows = ExampleRows(payloads.values())
        steps = origin(label, np.array(list(payloads)))
        steps["action"] = rows.integers("a_t")
        steps["terminated"] = rows.floats("d_t") == 0
        for features, read in ((_FLOATS, rows.floats), (_INTEGERS, rows.integers)):
            for ours, theirs in features.items():
                wanted = ours in ("reward", "episode_id") or options.wants(ours)
                if wanted and rows.having(theirs).any():
                    steps[ours] = read(theirs)
        steps["obs"] = rows.byte_strings("o_t", STACK)
        if options.wants("next_obs") and rows.having("o_tp1").any():
            steps["next_obs"] = rows.byte_strings("o_tp1", STACK)
            steps[HAS_NEXT] = ~rows.having(tf_example.FINAL_OBS_KNOWN)
        return fragments(steps)


def has_early_rewards(features: tf_example.Features) -> bool:
    """Whether rewards are stored a step early, as in the published shards but not in ours.

    Only the records that we write have both `episode_id` and `episode_idx`.
    """
    is_ours = "episode_id" in features and "episode_idx" in features
    return "episode_return" in features and not is_ours


def to_episode(features: tf_example.Features, number: int) -> Episodes:
    columns = {
        ours: tf_example.column(features, theirs)
        for theirs, ours in _EPISODE_SERIES.items()
        if theirs in features
    }
    id_: int | str = number - 1
    if "episode_id" in features:
        id_ = int(tf_example.column(features, "episode_id")[0])
    elif "episode_idx" in features:
        key = (tf_example.column(features, name)[0] for name in ("checkpoint_idx", "episode_idx"))
        id_ = "-".join(map(str, key))
    terminated = bool(tf_example.column(features, "discounts")[-1] == 0)
    return Episodes.single(columns, id_, terminated, truncated=not terminated)


def can_hold(episodes: Episodes) -> bool:
    """Whether the data fits these layouts: grey frames and one whole-number action."""
    obs = episodes.specs.get("obs")
    action = episodes.specs.get("action")
    if obs is None or action is None or action.shape or action.is_float:
        return False
    return obs.dtype == "uint8" and len(obs.shape) >= 2 and obs.shape[2:] in ((), (1,))


def _png_frames(episode: Episodes) -> list[bytes]:
    frames = episode.columns["obs"]
    if isinstance(frames, np.ndarray):
        frames = images.encode(frames)
    return list(frames.to_pylist())


def _series(episode: Episodes) -> tuple[Array, Array, dict[str, Array]]:
    """Rewards, discounts, and the logged probabilities if there are any."""
    rewards = episode.columns.get("reward", np.zeros(episode.steps)).astype(np.float32)
    discounts = np.ones(episode.steps, np.float32)
    discounts[-1] = not episode.terminated[0]
    logged = {}
    if "action_logp" in episode.columns:
        logged["action_logp"] = episode.columns["action_logp"]
    return rewards, discounts, logged


def episode_records(episode: Episodes, id_: int) -> Iterator[bytes]:
    rewards, discounts, logged = _series(episode)
    unclipped = episode.columns.get("unclipped_reward", rewards).astype(np.float32)
    yield tf_example.serialize(
        {
            "observations": _png_frames(episode)[: episode.steps],
            "actions": episode.columns["action"],
            # Our reader takes the reward from here, so clipping it would lose data.
            "clipped_rewards": rewards,
            "unclipped_rewards": unclipped,
            "discounts": discounts,
            "episode_id": id_,
            "episode_idx": id_,
            "checkpoint_idx": 0,
            "episode_return": unclipped.sum(),
            "clipped_episode_return": rewards.sum(),
            **logged,
        }
    )


def transition_records(episode: Episodes, id_: int) -> Iterator[bytes]:
    rewards, discounts, logged = _series(episode)
    spec = episode.specs["obs"]
    actions = episode.columns["action"]
    blank = images.encode(np.zeros((1, *spec.shape), spec.dtype)).to_pylist()
    frames = blank * (STACK - 1 - episode.history) + _png_frames(episode) + blank
    next_actions = episode.columns.get("a_tp1", np.append(actions[1:], 0))
    total = episode.columns.get("episode_return", rewards.sum(keepdims=True))[0]
    for t in range(episode.steps):
        features = {
            "o_t": frames[t : t + STACK],
            "o_tp1": frames[t + 1 : t + 1 + STACK],
            "a_t": actions[t],
            "a_tp1": next_actions[t],
            "r_t": rewards[t],
            "d_t": discounts[t],
            "episode_id": id_,
            "episode_return": np.float32(total),
        }
        features |= {name: column[t] for name, column in logged.items()}
        if t + 1 == episode.steps and not episode.has_final_obs[0]:
            features[tf_example.FINAL_OBS_KNOWN] = 0
        yield tf_example.serialize(features)
