"""Diffusion Policy's replay buffers, which UMI also writes: a Zarr store as a folder or a zip."""

import contextlib
import dataclasses
import functools
import itertools
import math
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names, limits, memory
from offline_rl.core.errors import DataError, MalformedError, warn
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block, FileSlice
from offline_rl.data.formats import keyed
from offline_rl.data.formats.base import Format, zipped
from offline_rl.data.formats.keyed import KeyChoice, StoredEpisode
from offline_rl.data.formats.zarr.arrays import NO_NUMBERS, Fetch, Header, ZarrArray
from offline_rl.data.options import ReadOptions
from offline_rl.data.storage.files import ZIP, File
from offline_rl.data.tables import roles

_ENDS = "meta/episode_ends"
_MARKER = f"{_ENDS}/.zarray"
# Keys that are left out of the default observation, since a robot lacks them when it acts.
_NOT_OBSERVED = re.compile(r"timestamps?|stage|.*action.*|.*demo_end_pose")
# UMI stores no actions. A gripper's action is the pose that it has at the next step.
_UMI_POSES = [
    f"robot{number}_{part}"
    for number in (0, 1)
    for part in ("eef_pos", "eef_rot_axis_angle", "gripper_width")
]
_SLICE_BYTES = 2**28
# Chunks of nothing but zeros may be left out of a store.
_MOST_ABSENT_CHUNKS = 2**17
# Opens the store, in whichever process reads it.
Opener = Callable[[], contextlib.AbstractContextManager[Fetch]]


class Zarr(Format):
    """The arrays in `data` run over all steps, and `meta/episode_ends` cuts them into episodes."""

    name = "zarr"
    folder_marker = _MARKER
    options = keyed.OPTIONS

    def detect(self, file: File, head: bytes) -> bool:
        if file.path.endswith("zarr.json") and b"zarr_format" in head:
            raise DataError(
                f"{file.name} is Zarr 3, which is not read. Save it with zarr_format=2."
            )
        return head.startswith(ZIP) and any(name.endswith(_MARKER) for name in zipped(file))

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        names = zipped(file)
        slices = []
        for root in [name.removesuffix(_MARKER) for name in names if name.endswith(_MARKER)]:
            paths = [name.removeprefix(root) for name in names if name.startswith(root)]
            opener = functools.partial(_open_zip, file, root)
            slices += _slices(f"{file.name}/{root}".rstrip("/"), paths, opener, file.size, options)
        return slices

    def folder_slices(self, files: Mapping[str, File], options: ReadOptions) -> list[FileSlice]:
        name = files[_MARKER].name.removesuffix(f"/{_MARKER}")
        size = sum(file.size for file in files.values())
        return _slices(name, list(files), functools.partial(_open_folder, files), size, options)


@contextlib.contextmanager
def _open_zip(file: File, root: str) -> Iterator[Fetch]:
    def fetch(path: str) -> bytes | None:
        with contextlib.suppress(KeyError), archive.open(root + path) as member:
            return member.read(limits.DECOMPRESSED_BYTES)
        return None

    with file.open() as stream, zipfile.ZipFile(stream) as archive:
        yield fetch


@contextlib.contextmanager
def _open_folder(files: Mapping[str, File]) -> Iterator[Fetch]:
    yield lambda path: files[path].read_as_stored() if path in files else None


def _slices(
    name: str, paths: list[str], opener: Opener, size: int, options: ReadOptions
) -> list[FileSlice]:
    with parsing(name, "a Zarr store of Diffusion Policy"), opener() as fetch:
        folders = [path.removesuffix("/.zarray") for path in paths if path.endswith("/.zarray")]
        headers = {path: Header.of(path, fetch(f"{path}/.zarray") or b"") for path in folders}
        bounds = _episode_bounds(headers[_ENDS], paths, fetch)
    arrays = {
        path.removeprefix("data/"): headers[path] for path in headers if path.startswith("data/")
    }
    left_out = {key: why for key, header in arrays.items() if (why := header.why_unreadable)}
    readable = {key: header for key, header in arrays.items() if key not in left_out}
    choice = _choose_keys(readable, left_out, options, name)
    used = {key: arrays[key] for key in choice.keys_for(options)}
    for key, header in used.items():
        if header.shape[0] != bounds[-1]:
            episode = min(len(bounds) - 2, np.searchsorted(bounds, header.shape[0], "right") - 1)
            raise DataError(
                f"{name}, episode {episode}: '{key}' ends at row {header.shape[0]}, but "
                f"episode_ends goes to {bounds[-1]}. Repair the store."
            )
    with parsing(name, "whole chunks"), opener() as fetch:
        for header in used.values():
            _check_claims(header, paths)
        stored = set(paths)
        used = {key: _allowing_gaps(header, stored, fetch, name) for key, header in used.items()}
    reading = choice.reading("at episode_ends", left_out)
    slice_rows = max(1, _SLICE_BYTES // sum(header.row_bytes for header in used.values()))
    slices = []
    for _, group in itertools.groupby(range(len(bounds) - 1), lambda n: bounds[n] // slice_rows):
        episodes = {number: (int(bounds[number]), int(bounds[number + 1])) for number in group}
        read = functools.partial(_read, name, opener, used, choice, episodes)
        share = size * len(episodes) // (len(bounds) - 1)
        slices.append(FileSlice(name, Zarr.name, share, read, whole_episodes=True, reading=reading))
    return slices


def _check_claims(header: Header, paths: list[str]) -> None:
    """Refuses an array that the store's few files cannot hold, before any of it is read."""
    limits.check_picture(header.path, header.shape[1:])
    chunks = math.prod(header.chunk_counts)
    if chunks > len(paths) + _MOST_ABSENT_CHUNKS:
        raise MalformedError(
            f"'{header.path}' claims {chunks:,} chunks, but the store has {len(paths):,} files"
        )


def _episode_bounds(header: Header, paths: list[str], fetch: Fetch) -> Array:
    if header.why_unreadable or len(header.shape) != 1 or not header.shape[0]:
        raise MalformedError(f"expected '{_ENDS}' to be a list of rows")
    if max(*header.shape, *header.chunks) > limits.LISTED_EPISODES:
        raise MalformedError(f"'{_ENDS}' is past the limit of {limits.LISTED_EPISODES:,} episodes")
    _check_claims(header, paths)
    bounds = np.r_[0, ZarrArray(header, fetch).rows(0, header.shape[0])].astype(np.int64)
    backwards = np.flatnonzero(np.diff(bounds) < 0)
    if len(backwards):
        raise MalformedError(f"episode {backwards[0]} ends before it starts, by '{_ENDS}'")
    return bounds


def _allowing_gaps(header: Header, stored: set[str], fetch: Fetch, name: str) -> Header:
    """The header, with `may_lack_chunks` set if its missing chunks seem to be left-out zeros.

    Some writers omit chunks of zeros. We assume so for sparse rewards, and for arrays whose stored
    rows are mostly zeros.
    """
    is_small = header.shape[0] * header.row_bytes <= _SLICE_BYTES
    role = roles.role_named(header.path.removeprefix("data/"))
    has_plain_rows = len(header.shape) <= 2 and header.chunks[1:] == header.shape[1:]
    if role == "action" or not is_small or not has_plain_rows:
        return header
    is_stored = np.array([path in stored for path in header.chunk_paths()])
    if is_stored.all():
        return header
    lenient = dataclasses.replace(header, may_lack_chunks=True)
    rows = ZarrArray(lenient, fetch).rows(0, header.shape[0])
    stored_rows = rows[np.repeat(is_stored, header.chunks[0])[: len(rows)]]
    fill_value = header.fill_value or 0
    is_blank_row = (stored_rows == fill_value).all(axis=tuple(range(1, rows.ndim)))
    # Rewards count as sparse unless every stored one is nonzero.
    is_sparse = role == "reward" and (is_blank_row.any() or not len(is_blank_row))
    if 2 * is_blank_row.sum() <= len(is_blank_row) and not is_sparse:
        return header
    warn(
        f"{name}: {(~is_stored).sum()} chunks of '{header.path}' are missing, and read "
        f"as {fill_value}."
    )
    return lenient


def _choose_keys(
    arrays: Mapping[str, Header], left_out: Mapping[str, str], options: ReadOptions, name: str
) -> KeyChoice:
    """Only `action` has a fixed name, so whatever has no other role is observed."""
    for key, why in left_out.items():
        # By default, every array that holds rows of numbers is wanted.
        is_wanted = key in roles.chosen_names(options) if options.columns else why != NO_NUMBERS
        if is_wanted:
            raise DataError(
                f"{name}: '{key}' cannot be used: {why}. Choose other keys with --column "
                "obs=KEY,KEY (columns=)."
            )
    role_of = {key: roles.role_named(key) for key in arrays}
    observed = [k for k in arrays if role_of[k] in (None, "obs") and not _NOT_OBSERVED.fullmatch(k)]
    usual: roles.Sources = {**keyed.observation_names({key: key for key in observed})}
    if _UMI_POSES[0] in arrays:
        usual["action"] = [key for key in _UMI_POSES if key in arrays]
    usual |= {role: key for key, role in role_of.items() if role in ("action", "reward")}
    cameras = [key for key in arrays if keyed.is_camera(arrays[key])]
    return KeyChoice.of(arrays, usual, cameras, options, name)


def _read(
    name: str,
    opener: Opener,
    headers: Mapping[str, Header],
    choice: KeyChoice,
    episodes: Mapping[int, tuple[int, int]],
    options: ReadOptions,
) -> Iterator[Block]:
    row_bytes = sum(headers[key].row_bytes for key in choice.keys_for(options))
    action_keys = roles.used(choice.sources, column_names.under("action", choice.sources))
    aims_at_next_pose = all(key in _UMI_POSES for key in action_keys)

    def find(bounds: tuple[int, int]) -> StoredEpisode:
        start, stop = bounds

        def load(key: str, role: str) -> Any:
            rows = arrays[key].rows(start, stop)
            if aims_at_next_pose and role != "obs":
                rows = rows[1:] if role == "action" else rows[:-1]
            return _as_pixels(rows) if keyed.is_camera(rows) else rows

        return StoredEpisode(load, (stop - start) * row_bytes)

    band_bytes = sum(headers[key].band_bytes for key in choice.keys_for(options))
    memory.require(
        band_bytes,
        options.budget,
        f"{name}: one chunk of each array",
        ", or save it in smaller chunks",
    )
    with opener() as fetch:
        arrays = {key: ZarrArray(header, fetch) for key, header in headers.items()}
        yield from choice.read(f"{name}, episode ", "whole chunks", episodes.items(), find, options)


def _as_pixels(pictures: Array) -> Array:
    """PushT stores its colour pictures as floats, which are whole numbers from 0 to 255."""
    if pictures.dtype.kind != "f" or pictures.shape[-1] != 3 or pictures.max(initial=0) <= 1:
        return pictures
    with np.errstate(invalid="ignore"):
        pixels = pictures.astype(np.uint8)
    return pixels if np.array_equal(pixels, pictures) else pictures
