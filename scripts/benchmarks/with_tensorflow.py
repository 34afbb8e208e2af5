"""tf.data, parsing only what BC needs, with parallel reads and maps in any order."""

import os
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
import timing
from timing import BATCH, PASSES, Result

PARALLEL = {"num_parallel_calls": 2 * len(os.sched_getaffinity(0)), "deterministic": False}
SHUFFLED = 10_000


def records(folder: Path) -> tf.data.Dataset:
    files = sorted(map(str, folder.iterdir()))
    return tf.data.TFRecordDataset(files, "GZIP", num_parallel_reads=len(files))


def measure(samples: Callable[[], tf.data.Dataset]) -> Result:
    def batches() -> tf.data.Dataset:
        options = tf.data.Options()
        options.threading.private_threadpool_size = PARALLEL["num_parallel_calls"]
        options.experimental_optimization.map_and_batch_fusion = False
        return samples().repeat(PASSES).batch(BATCH).prefetch(4).with_options(options)

    first = next(iter(batches()))[0].numpy()
    return timing.drain(lambda: (action for _, action in batches())) | timing.pixels(first)


def transition_shards(folder: Path) -> Result:
    features = {
        "o_t": tf.io.FixedLenFeature([4], tf.string),
        "a_t": tf.io.FixedLenFeature([], tf.int64),
    }

    def parse(batch: tf.Tensor) -> dict[str, tf.Tensor]:
        return tf.io.parse_example(batch, features)

    def decode(step: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        frames = [tf.io.decode_png(frame, 1) for frame in tf.unstack(step["o_t"])]
        return tf.reshape(tf.concat(frames, 0), [4, 84, 84]), step["a_t"]

    return measure(
        lambda: (
            records(folder)
            .shuffle(SHUFFLED)
            .batch(BATCH)
            .map(parse, **PARALLEL)
            .unbatch()
            .map(decode, **PARALLEL)
        )
    )


def episode_shards(folder: Path) -> Result:
    kinds = {"observations": tf.string, "actions": tf.int64}
    features = {name: tf.io.FixedLenSequenceFeature([], kind, True) for name, kind in kinds.items()}

    def stacks(record: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        episode = tf.io.parse_single_example(record, features)
        frames = tf.map_fn(
            lambda png: tf.io.decode_png(png, 1),
            episode["observations"],
            fn_output_signature=tf.uint8,
        )
        padded = tf.pad(tf.reshape(frames, [-1, 84, 84]), [[3, 0], [0, 0], [0, 0]])
        return tf.gather(padded, tf.range(tf.shape(frames)[0])[:, None] + tf.range(4)), episode[
            "actions"
        ]

    return measure(lambda: records(folder).map(stacks, **PARALLEL).unbatch().shuffle(SHUFFLED))


if __name__ == "__main__":
    timing.main(globals())
