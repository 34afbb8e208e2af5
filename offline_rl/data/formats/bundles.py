"""Joins the slices of many small files into bundles, to save the overhead of a task a file."""

import dataclasses
import functools
import itertools
import posixpath
from collections.abc import Iterator, Sequence

from offline_rl.data.bad_records import skipping
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import File

_SMALL_BYTES = 2**20
_BUNDLE_BYTES = 2**23
# Enough bundles must remain to share among workers, and for a stream to mix.
_FEWEST_BUNDLES = 32


def runs_of_files(files: Sequence[File]) -> list[list[File]]:
    """Groups consecutive small files with the same extension. A large file is a group of one."""
    most_files = len(files) // _FEWEST_BUNDLES
    runs: list[list[File]] = []
    nbytes = 0
    for file in files:
        nbytes += file.size
        has_room = runs and nbytes <= _BUNDLE_BYTES and len(runs[-1]) < most_files
        if not (has_room and _are_small_and_alike(runs[-1][-1], file)):
            runs.append([])
            nbytes = file.size
        runs[-1].append(file)
    return runs


def joined(slices: Sequence[FileSlice]) -> list[FileSlice]:
    """One slice for each run of these that differ only in their files."""

    def description(each: FileSlice) -> tuple[object, ...]:
        return each.format, each.whole_episodes, each.spaces, each.reading, each.options

    bundles = []
    for _, group in itertools.groupby(slices, description):
        alike = list(group)
        files = {name: file for each in alike for name, file in each.files.items()}
        size = sum(each.size for each in alike)
        read = functools.partial(_read_each, alike)
        bundles.append(
            dataclasses.replace(alike[0], size=size, read=read, files=files, episodes=None)
        )
    return bundles


def _read_each(slices: Sequence[FileSlice], options: ReadOptions) -> Iterator[Block]:
    for each in slices:
        yield from skipping(each.read(options), options)


def _are_small_and_alike(*files: File) -> bool:
    endings = {posixpath.splitext(file.path)[1] for file in files}
    return len(endings) == 1 and all(file.size < _SMALL_BYTES for file in files)
