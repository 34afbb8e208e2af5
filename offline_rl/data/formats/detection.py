"""Tells each file's format from its content."""

import codecs
import posixpath
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from offline_rl.core.errors import DataError
from offline_rl.data.blocks import (
    BadRecordError,
    Block,
    FileSlice,
    ReadOptions,
    ReadWarning,
    reading,
    skip_or_raise,
)
from offline_rl.data.containers import tfrecord
from offline_rl.data.formats import csv as csv_table
from offline_rl.data.formats import example_shards, hdf5, minari, parquet, rlds
from offline_rl.data.formats import json as json_lines
from offline_rl.data.storage.files import File


def pieces_of(files: Sequence[File], options: ReadOptions) -> list[FileSlice]:
    found: list[FileSlice] = []
    loose = {file.path: file for file in files}
    for file in files:
        # Some formats are whole folders, which are known by their metadata files.
        folder, name = posixpath.split(file.path)
        if name not in (rlds.MARKERS[0], "metadata.json") or file.path not in loose:
            continue
        inside = {p[len(folder) + 1 :]: f for p, f in loose.items() if p.startswith(folder + "/")}
        if set(rlds.MARKERS) <= set(inside):
            found += rlds.pieces(inside, options)
        elif minari.is_minari(inside):
            found += minari.pieces(inside)
        else:
            continue
        loose = {path: f for path, f in loose.items() if not path.startswith(folder + "/")}
    with ThreadPoolExecutor(8) as pool:
        for pieces in pool.map(partial(_pieces_or_note, options=options), loose.values()):
            found += pieces
    return found


def _pieces_or_note(file: File, options: ReadOptions) -> list[FileSlice]:
    try:
        return _pieces_of_file(file, options)
    except BadRecordError as error:
        return [FileSlice(file.name, "", 0, partial(_only, skip_or_raise(error, options)), True)]


def _only(note: ReadWarning, options: ReadOptions) -> Iterator[Block]:
    yield note


def _pieces_of_file(file: File, options: ReadOptions) -> list[FileSlice]:
    with reading(file.name, "a whole, readable file"):
        head = file.read(2**14)
        if head.startswith(b"PK\x03\x04") and file.zip_member is None:
            members = file.members()
            if any(
                member.name.endswith((".npy", "workbook.xml", "data.pkl")) for member in members
            ):
                raise DataError(
                    f"{file.name} is a NumPy, Excel or PyTorch archive, which is not read. "
                    "Load it yourself and use from_arrays, or save it as CSV or Parquet."
                )
            return [piece for member in members for piece in _pieces_or_note(member, options)]
    text = head.removeprefix(codecs.BOM_UTF8).lstrip()
    if head.startswith(b"PAR1"):
        return parquet.pieces(file, options)
    if tfrecord.is_tfrecord(head):
        return example_shards.pieces(file, options)
    if head.startswith(hdf5.MAGIC):
        with hdf5.opened(file) as top:
            is_minari = len(top) and all(key.startswith("episode_") for key in top)
        return [minari.hdf5_piece(file, {})] if is_minari else hdf5.d4rl_pieces(file)
    if not text and len(head) < 2**14:
        return []
    if b"\0" in text or text.startswith(b"\x80"):
        raise BadRecordError(
            f"{file.name}: expected JSON or CSV in UTF-8, Parquet, TFRecord or HDF5, but the file "
            f"starts with {head[:12]!r}, which is none of them (pickles and UTF-16 are not read)"
        )
    if text.startswith((b"{", b"[")) or b'{"' in text.partition(b"\n")[2][:2] or not text:
        return json_lines.pieces(file, head)
    return csv_table.pieces(file)
