"""Writes episodes as our Parquet layout, RLlib JSON or RL Unplugged TFRecord."""

import functools
import itertools
import json
import posixpath
import random
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

import numpy as np
import pyarrow.parquet as pq
from isal import igzip

from offline_rl.core import column_names
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, require_choice
from offline_rl.core.specs import Spaces
from offline_rl.data.containers import packed, tfrecord
from offline_rl.data.layouts import atari, control_suite, native
from offline_rl.data.stitching.segments import form_of, merged
from offline_rl.data.storage import files

FORMATS = ("parquet", "json", "tfrecord")
LAYOUTS = ("episodes", "transitions")
_SHARD_BYTES, _BLOCK_BYTES = 64 * 2**20, 2**21
_OUR_SHARD = re.compile(r"part-\d{5,}\.(parquet|json)|run_1-\d{5,}-of-\d{5,}")

# A block, and how many episodes came before it.
Counted = tuple[int, Episodes]


def write(
    blocks: Iterable[Episodes],
    path: files.PathLike,
    *,
    format: str,
    layout: str | None,
    spaces: Spaces,
    overwrite: bool,
    shard_steps: int | None = None,
) -> None:
    """Fills a hidden folder beside `path`, and gives it that name once it is complete."""
    require_choice("format", format, *FORMATS)
    require_choice("layout", layout, None, *LAYOUTS)
    if layout == "transitions" and format != "tfrecord":
        raise UserError("The transitions layout is a TFRecord layout. Add --format tfrecord.")
    filesystem, target = files.locate(path)
    _check_target(filesystem, target, path, overwrite)
    parent, name = posixpath.split(target)
    staging, retired = (f"{parent}/.{name}.{uuid.uuid4().hex[:8]}.{end}" for end in ("new", "old"))
    writers: dict[str, Callable[[IO[bytes], Iterable[Counted]], None]] = {
        "parquet": functools.partial(_write_parquet, spaces=spaces),
        "json": _write_json,
        "tfrecord": functools.partial(_write_tfrecord, layout=layout),
    }
    moved = False
    try:
        filesystem.makedirs(staging, exist_ok=True)
        shards = []
        for number, shard in enumerate(_shards(blocks, shard_steps)):
            shards.append(f"{staging}/part-{number:05d}.{format}")
            with filesystem.open(shards[-1], "wb") as stream:
                writers[format](stream, shard)
        for number, shard_path in enumerate(shards if format == "tfrecord" else []):
            filesystem.mv(shard_path, f"{staging}/run_1-{number:05d}-of-{len(shards):05d}")
        _check_target(filesystem, target, path, overwrite)
        if moved := filesystem.exists(target):
            files.move_folder(filesystem, target, retired)
        files.move_folder(filesystem, staging, target)
        files.remove_folder(filesystem, retired)
    except OSError as error:
        fate = f"What was there is in {retired}" if moved else "Nothing there was changed"
        raise UserError(f"Cannot write {path}: {error}. {fate}.") from error
    finally:
        files.remove_folder(filesystem, staging)


def _check_target(filesystem: Any, target: str, path: files.PathLike, overwrite: bool) -> None:
    if filesystem.isfile(target):
        raise UserError(f"{path} is a file. Name a new folder to write into.")
    present = filesystem.ls(target, detail=False) if filesystem.exists(target) else []
    if not all(_OUR_SHARD.fullmatch(posixpath.basename(entry)) for entry in present):
        raise UserError(f"{path} holds files that we did not write. Name a new folder.")
    if present and not overwrite:
        raise UserError(f"{path} already holds data. Name a new folder, or add --overwrite.")


def _shards(blocks: Iterable[Episodes], shard_steps: int | None) -> Iterator[Iterator[Counted]]:
    """A new file starts when one is full, or when the columns change."""

    def numbered() -> Iterator[tuple[int, Counted]]:
        shard, fullness, episodes, previous = 0, 0.0, 0, None
        for whole in merged(blocks, _BLOCK_BYTES):
            assert isinstance(whole, Episodes)
            for block in whole.in_blocks(_BLOCK_BYTES * whole.steps // whole.nbytes):
                schema = {
                    n: (form_of(c), getattr(c, "dtype", None)) for n, c in block.columns.items()
                }
                schema["@id"] = (block.ids.dtype.kind, None)
                if fullness >= 1 or previous not in (None, schema):
                    shard, fullness = shard + 1, 0
                yield shard, (episodes, block)
                fullness += max(block.nbytes / _SHARD_BYTES, block.steps / (shard_steps or np.inf))
                episodes, previous = episodes + len(block), schema

    for _, group in itertools.groupby(numbered(), key=lambda item: item[0]):
        yield (counted for _, counted in group)


def _write_parquet(stream: IO[bytes], shard: Iterable[Counted], spaces: Spaces) -> None:
    tables = (native.to_table(block, spaces) for _, block in shard)
    first = next(tables)
    with pq.ParquetWriter(
        stream, first.schema, compression="zstd", write_page_checksum=True
    ) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


def _write_json(stream: IO[bytes], shard: Iterable[Counted]) -> None:
    for before, block in shard:
        if not block.ordered:
            raise UserError(
                "RLlib JSON would give these single transitions a time order that they lack. "
                "Write them as parquet or tfrecord."
            )
        text = [name for name, spec in block.specs.items() if spec.encoding in ("text", "bytes")]
        numbers = block.replace(columns={n: c for n, c in block.columns.items() if n not in text})
        for number, episode in enumerate(numbers, before):
            # Batches stay far below the reader's limit for a line.
            rows = max(1, 2**25 // sum(spec.nbytes for spec in numbers.specs.values()))
            for start in range(0, len(episode), rows):
                for batch in _sample_batches(
                    episode, number, start, min(len(episode), start + rows)
                ):
                    stream.write(json.dumps(batch, separators=(",", ":")).encode() + b"\n")


def _sample_batches(episode: Episode, id_: int, start: int, stop: int) -> Iterator[dict[str, Any]]:
    def rows(value: Any, shift: int = 0) -> Any:
        leaves = column_names.flatten("x", value).items()
        return column_names.nest(
            "x", {name: leaf[start + shift : stop + shift] for name, leaf in leaves}
        )

    known = len(next(iter(column_names.flatten("", {"obs": episode.obs}).values())))
    if known == stop and stop - start > 1:
        # The last step has no next observation, so it takes a line of its own without one.
        yield from _sample_batches(episode, id_, start, stop - 1)
        yield from _sample_batches(episode, id_, stop - 1, stop)
        return
    steps = np.arange(start, stop)
    last = steps == len(episode) - 1
    plain = {
        **{n: rows(v) for n, v in episode.extras.items() if "/" not in n and n != "agent"},
        "actions": rows(episode.actions),
        **({} if episode.rewards is None else {"rewards": rows(episode.rewards)}),
        "terminateds": last & episode.terminated,
        "truncateds": last & episode.truncated,
        "eps_id": np.full(len(steps), id_),
        "t": steps + episode.first_step,
    }
    yield {
        "type": "SampleBatch",
        "obs": packed.pack(rows(episode.obs)),
        **({"new_obs": packed.pack(rows(episode.obs, 1))} if known > stop else {}),
        **{
            n: v.tolist() if isinstance(v, np.ndarray) else packed.pack(v) for n, v in plain.items()
        },
    }


def _write_tfrecord(stream: IO[bytes], shard: Iterable[Counted], layout: str | None) -> None:
    shuffled: list[bytes] = []
    with igzip.IGzipFile(filename="", fileobj=stream, mode="wb", mtime=0) as zipped:
        for before, block in shard:
            to_records = _record_writer(block, layout)
            for index in range(len(block)):
                keeps_id = not block.ordered and block.ids.dtype.kind == "i"
                id_ = int(block.ids[index]) if keeps_id else before + index
                for record in to_records(block.select(slice(index, index + 1)), id_):
                    if to_records is atari.transition_records:
                        shuffled.append(record)
                    else:
                        tfrecord.write(zipped, record)
        random.Random(0).shuffle(shuffled)
        for record in shuffled:
            tfrecord.write(zipped, record)


def _record_writer(
    block: Episodes, layout: str | None
) -> Callable[[Episodes, int], Iterator[bytes]]:
    if not block.ordered and (layout == "episodes" or block.history != atari.STACK - 1):
        raise UserError("Single transitions cannot be written as episodes. Write them as parquet.")
    if atari.is_atari(block):
        as_transitions = layout == "transitions" or not block.ordered
        return atari.transition_records if as_transitions else atari.episode_records
    if layout == "transitions" or "action" not in block.columns:
        raise UserError(
            "RL Unplugged's layouts hold one action array, and as transitions only grey frames "
            "with a discrete action. Use the episodes layout, or write parquet."
        )
    return control_suite.records
