"""TFRecord shards of `tf.train.Example`: RL Unplugged's layouts, or one record a step."""

import functools
import random
from collections.abc import Callable, Iterator
from typing import IO, Any

from isal import igzip

from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice, ReadWarning
from offline_rl.data.formats.base import Format, Shard, check_text_can_be_dropped
from offline_rl.data.formats.tfrecord import atari, control_suite, framing, tf_example
from offline_rl.data.options import ReadOptions
from offline_rl.data.shifting import shifted
from offline_rl.data.storage.files import File
from offline_rl.data.tables import records

# Takes one episode and its id.
RecordWriter = Callable[[Episodes, int], Iterator[bytes]]
# Python objects take about this many times the bytes of the records that they are parsed from.
_PARSING_GROWTH = 8


class TFRecord(Format):
    """The features of a shard's first record tell its layout."""

    name = "tfrecord"
    yields_steps = True

    def detect(self, file: File, head: bytes) -> bool:
        return framing.is_tfrecord(head)

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        features = _first_features(file, options)
        if options.to_steps is not None:
            return super().slices(file, head, options)
        if atari.holds_transition(features):
            layout = "rlu-atari-transitions"
            reading = atari.TRANSITIONS_READING
            read = functools.partial(atari.read_transitions, file)
        elif atari.holds_episode(features):
            layout = "rlu-atari-episodes"
            reading = atari.EPISODES_READING
            # If the user's `shift` names the reward, that moves it later, so it is not moved here.
            moves_rewards = atari.has_early_rewards(features) and "reward" not in options.shift
            to_episode = _with_rewards_moved if moves_rewards else atari.to_episode
            read = functools.partial(_read_episodes, file, to_episode)
        elif control_suite.holds_episode(features):
            is_real_world = control_suite.is_real_world(features)
            layout = "rlu-real-world" if is_real_world else "rlu-control-suite"
            reading = control_suite.READING
            read = functools.partial(_read_episodes, file, control_suite.to_episode)
        else:
            return super().slices(file, head, options)
        return [FileSlice(file.name, layout, file.size, read, whole_episodes=True, reading=reading)]

    def read(self, file: File, options: ReadOptions) -> Iterator[Block]:
        """A shard in none of RL Unplugged's layouts is a table with one record a row."""
        label = f"{file.name}, record"
        payloads = framing.payloads(file, options)
        for batch in framing.batched(payloads, options.block_bytes // _PARSING_GROWTH):
            if isinstance(batch, ReadWarning):
                yield batch
                continue
            rows = [
                (number, _row(payload, f"{label} {number}")) for number, payload in batch.items()
            ]
            yield from records.read_records(rows, label, options)

    def write(self, stream: IO[bytes], episodes: Shard) -> None:
        """Gzipped, as RL Unplugged's are. Transitions are shuffled within the shard."""
        transitions: list[bytes] = []
        with igzip.IGzipFile(filename="", fileobj=stream, mode="wb", mtime=0) as zipped:
            for first_number, block in episodes.blocks:
                to_records = _record_writer(block, episodes.layout)
                # Only its id says which episode a single transition is from.
                keeps_ids = not block.ordered and block.ids.dtype.kind == "i"
                for index in range(len(block)):
                    id_ = int(block.ids[index]) if keeps_ids else first_number + index
                    for record in to_records(block.select(slice(index, index + 1)), id_):
                        if to_records is atari.transition_records:
                            transitions.append(record)
                        else:
                            framing.write(zipped, record)
            random.Random(0).shuffle(transitions)
            for record in transitions:
                framing.write(zipped, record)

    def shard_name(self, number: int, count: int) -> str:
        return f"run_1-{number:05d}-of-{count:05d}"


def _first_features(file: File, options: ReadOptions) -> tf_example.Features:
    for record in framing.payloads(file, options):
        if not isinstance(record, ReadWarning):
            number, payload = record
            with parsing(f"{file.name}, record {number}", "a tf.train.Example"):
                return tf_example.parse(payload)
    return {}


def _read_episodes(
    file: File, to_episode: Callable[[tf_example.Features, int], Episodes], options: ReadOptions
) -> Iterator[Block]:
    return framing.read_episodes(file, framing.payloads(file, options), to_episode, options)


def _with_rewards_moved(features: tf_example.Features, number: int) -> Episodes:
    return shifted(atari.to_episode(features, number), {"reward": "early"})


def _row(payload: bytes, place: str) -> dict[str, Any]:
    with parsing(place, "a tf.train.Example"):
        features = tf_example.parse(payload)
    row = {}
    for name in sorted(features):
        items = tf_example.column(features, name).tolist()
        row[name] = items[0] if len(items) == 1 else items
    return row


def _record_writer(block: Episodes, layout: str | None) -> RecordWriter:
    if not block.ordered and (layout == "episodes" or block.history != atari.STACK - 1):
        raise UserError("Single transitions cannot be written as episodes. Write them as parquet.")
    check_text_can_be_dropped(block, "A TFRecord shard")
    if atari.can_hold(block):
        as_transitions = layout == "transitions" or not block.ordered
        return atari.transition_records if as_transitions else atari.episode_records
    if layout == "transitions" or "action" not in block.columns:
        raise UserError(
            "RL Unplugged's layouts hold one action array, and as transitions only grey frames "
            "with a discrete action. Use the episodes layout, or write parquet."
        )
    return control_suite.records
