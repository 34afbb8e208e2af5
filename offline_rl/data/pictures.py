"""Loads the pictures that a table names by their paths. Until then, they are text."""

import base64
import dataclasses
import functools
import io
import os
import posixpath
import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names, images, limits
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.blocks import Block, BlockReader, FileSlice
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import PICTURE, Reading
from offline_rl.data.storage.store import LOCAL, Storage, locate
from offline_rl.data.tables.kinds import BASE64_PICTURE

_ADVICE = (
    "If the pictures are elsewhere, name their folder with --pictures FOLDER (pictures=). If the "
    "names are only labels, read them with --kind SOURCE=category (kinds=)."
)


@dataclasses.dataclass(frozen=True)
class Folder:
    """The folder that a table's picture paths are relative to. A path cannot climb out of it."""

    storage: Storage
    path: str

    def read(self, cell: str) -> bytes:
        """The picture that a cell names or holds in base64, as the bytes of a PNG or JPEG file.

        The path may be from another machine, so its leading folders are dropped one by one until
        the rest names a file in this folder.
        """
        if match := BASE64_PICTURE.match(cell):
            return base64.b64decode(cell[len(match["header"] or "") :])
        parts = [part for part in re.split(r"[/\\]", cell.strip()) if part not in ("", ".")]
        for start in range(len(parts)):
            path = posixpath.join(self.path, *parts[start:])
            if ".." not in parts[start:] and self.storage.is_file(path):
                return _as_png_or_jpeg(self.storage.read(path))
        raise FileNotFoundError(cell)


def from_own_path(cell: str) -> bytes:
    """Reads a picture that the user's own table or call names, anywhere on this machine."""
    if BASE64_PICTURE.match(cell):
        return Folder(LOCAL, "").read(cell)
    folder, name = os.path.split(os.path.abspath(os.path.expanduser(cell.strip())))
    return Folder(LOCAL, folder).read(name)


def loading(
    readers: list[BlockReader], reading: Reading, slices: Sequence[FileSlice]
) -> list[BlockReader]:
    """Readers that give pictures in the place of their paths."""
    sources = {
        name: reading.roles[name][0]
        for name in column_names.under("obs", reading.roles)
        if reading.kinds.get(reading.roles[name][0]) == PICTURE
    }
    if not sources:
        return readers
    files = {name: file for each in slices for name, file in each.files.items()}
    loader = _Loader(sources, FileSlice("", "", 0, readers[0], files=files))
    return [functools.partial(loader.blocks, read) for read in readers]


@dataclasses.dataclass(frozen=True)
class _Loader:
    # Our names for the columns of paths, and the table's.
    sources: dict[str, str]
    # Only to tell which file a row is from.
    tables: FileSlice

    def blocks(self, read: BlockReader, options: ReadOptions) -> Iterator[Block]:
        named = Folder(*locate(options.pictures)) if options.pictures else None
        for block in read(options):
            if not isinstance(block, Episodes):
                yield block
                continue
            # One at a time, since a block of paths may stand for gigabytes of pictures.
            loaded: list[Episodes] = []
            for number in range(len(block)):
                try:
                    loaded.append(
                        self._loaded(block.select(slice(number, number + 1)), named, options)
                    )
                except BadRecordError as error:
                    yield skip_or_raise(error, options)
                if loaded and (
                    number + 1 == len(block)
                    or len(loaded) * loaded[-1].nbytes > options.block_bytes
                ):
                    yield Episodes.concat(loaded)
                    loaded = []

    def _loaded(self, episode: Episodes, named: Folder | None, options: ReadOptions) -> Episodes:
        columns = dict(episode.columns)
        steps = np.arange(episode.obs_offsets[-1]).clip(max=episode.steps - 1)
        labels = columns[column_names.FILE].take(steps).to_pylist()
        for name in filter(columns.__contains__, self.sources):
            source, contents = self.sources[name], []
            for row, cell in enumerate(columns[name].to_pylist()):
                file = self.tables.file_of(labels[row])
                folder = named or (file and Folder(file.storage, posixpath.dirname(file.path)))
                try:
                    contents.append(folder.read(cell) if folder else from_own_path(cell))
                except (FileNotFoundError, ValueError) as error:
                    where = f" in {folder.path}" if folder and folder.storage.is_local else ""
                    place = f"{episode.place(name, row)}, column '{source}'"
                    problem = f"{place}: found no picture {cell[:200]!r}{where}"
                    raise BadRecordError(problem, _ADVICE.replace("SOURCE", source)) from error
                if not row:
                    options.require_room(len(contents[0]) * len(steps), episode.place(name, row))
            columns[name] = pa.array(contents, pa.large_binary())
        return episode.replace(columns=columns)


def _as_png_or_jpeg(content: bytes) -> bytes:
    if content.startswith((images.PNG, images.JPEG)):
        return content
    from PIL import Image

    try:
        picture = Image.open(io.BytesIO(content), formats=("BMP", "GIF", "PPM", "TIFF", "WEBP"))
        limits.check_picture("a picture", picture.size)
        stream = io.BytesIO()
        picture.save(stream, "PNG", compress_level=1)
    except (OSError, Image.DecompressionBombError) as error:
        raise MalformedError(str(error)) from error
    return stream.getvalue()
