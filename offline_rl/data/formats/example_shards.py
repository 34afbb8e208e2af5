"""Tells which layout a shard of `tf.train.Example` records has."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from offline_rl.core.episodes import Episodes
from offline_rl.data.blocks import Block, FileSlice, ReadOptions, ReadWarning, reading
from offline_rl.data.containers import tf_example, tfrecord
from offline_rl.data.layouts import atari, control_suite
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records


def pieces(file: File, options: ReadOptions) -> list[FileSlice]:
    first = next(
        (r for r in tfrecord.payloads(file, options) if not isinstance(r, ReadWarning)), None
    )
    with reading(f"{file.name}, record 1", "a tf.train.Example"):
        features = tf_example.parse(first[1]) if first else {}
    found = set() if options.to_steps else set(features)
    if found >= {"o_t", "a_t", "d_t"}:
        name, read = "rlu-atari-transitions", functools.partial(atari.read_transitions, file)
    elif found >= {"observations", "actions", "discounts"} and _is_atari(features):
        name, read = "rlu-atari-episodes", functools.partial(_episodes, file, atari.to_episode)
    elif found >= {"action", "reward", "discount", "step_type"}:
        name = "rlu-real-world" if control_suite.is_real_world(features) else "rlu-control-suite"
        read = functools.partial(_episodes, file, control_suite.to_episode)
    else:
        return [FileSlice(file.name, "tfrecord", file.size, functools.partial(_steps, file))]
    return [FileSlice(file.name, name, file.size, read, whole_episodes=True)]


def _is_atari(features: tf_example.Features) -> bool:
    """A table of steps may have the same names, but Atari's rewards are called otherwise."""
    has_frames = features["observations"].WhichOneof("kind") == "bytes_list"
    return has_frames and "reward" not in features and "rewards" not in features


def _episodes(
    file: File, to_episode: Callable[[tf_example.Features, int], Episodes], options: ReadOptions
) -> Iterator[Block]:
    return tfrecord.read_episodes(file, tfrecord.payloads(file, options), to_episode, options)


def _steps(file: File, options: ReadOptions) -> Iterator[Block]:
    """Any other shard is a table with one record a row."""
    label = f"{file.name}, record"
    for batch in tfrecord.batched(tfrecord.payloads(file, options), options.block_bytes // 8):
        if isinstance(batch, ReadWarning):
            yield batch
        else:
            rows = [
                (number, _row(payload, f"{label} {number}")) for number, payload in batch.items()
            ]
            yield from records.read_records(rows, label, options)


def _row(payload: bytes, place: str) -> dict[str, Any]:
    with reading(place, "a tf.train.Example"):
        features = tf_example.parse(payload)
    lists = {name: tf_example.column(features, name).tolist() for name in sorted(features)}
    return {name: found[0] if len(found) == 1 else found for name, found in lists.items()}
