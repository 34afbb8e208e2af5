"""`Format`: the base class of every file format, ours and users'."""

import dataclasses
import functools
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import IO, Any, ClassVar, NamedTuple

from offline_rl.core import column_names
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import UserError, warn
from offline_rl.core.specs import Spaces
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block, FileSlice, ReadWarning, with_origin
from offline_rl.data.formats.arrow import arrow_tables
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables.own_episodes import as_block

HEAD_BYTES = 2**14
# Opens the file at a path within the folder that is being written.
OpenForWriting = Callable[[str], AbstractContextManager[IO[bytes]]]


class NumberedBlock(NamedTuple):
    """A block of episodes, and how many episodes of the dataset came before it."""

    first_number: int
    episodes: Episodes


@dataclasses.dataclass(frozen=True)
class Shard:
    """The episodes to write into one file. Iterating gives each `Episode`, once."""

    # The same episodes as columns, with their images still encoded.
    blocks: Iterable[NumberedBlock]
    spaces: Spaces
    # The `layout=` that was given to `write`.
    layout: str | None
    # Which source columns had which roles and kinds when the data was read.
    reading: Reading = dataclasses.field(default_factory=Reading)

    def __iter__(self) -> Iterator[Episode]:
        for block in self.blocks:
            yield from block.episodes


class Format:
    """A file format: how to tell its files, how to read one, and optionally how to write one.

    Subclass it, and give an instance to `register_format`.
    """

    # What `inspect` shows, what `--format` takes, and the ending of the files that are written.
    name: ClassVar[str]
    # Set this if `read` yields tables with one row a step, rather than `Episode`s.
    yields_steps: ClassVar[bool] = False
    # Which of `FORMAT_OPTIONS`, such as `split` and `columns`, it takes. The others are refused.
    # None means `TABLE_OPTIONS` if it yields steps, and otherwise `EPISODE_OPTIONS`.
    options: ClassVar[Collection[str] | None] = None
    # For a format that is a whole folder: the path of a file that such a folder always holds.
    folder_marker: ClassVar[str | None] = None
    # If it has `write_folder`: glob patterns for the paths that it writes. Only those are replaced.
    folder_files: ClassVar[tuple[str, ...]] = ()
    # Whether it takes `VideoFrames` as they are. Other writers get their pixels.
    _writes_video: ClassVar[bool] = False

    def _may_replace(self, names: Collection[str]) -> bool:
        """Whether overwriting may delete these files, given that they match `folder_files`."""
        return True

    def detect(self, file: File, head: bytes) -> bool:
        """Whether the file has this format. `head` is its first 16 KiB."""
        return False

    def read(self, file: File, options: ReadOptions) -> Iterator[Any]:
        """Yields the file's `Episode`s, or tables of its steps. It may run in another process.

        `file.open()` gives the content as a binary stream, and `file.name` its path or URI.
        A table should take about `options.block_bytes` at most.
        """
        raise NotImplementedError(f"{type(self).__name__} has no read method")

    def write(self, stream: IO[bytes], episodes: Shard) -> None:
        """Writes these episodes as one file."""
        raise NotImplementedError

    def folder_parts(self, files: Mapping[str, File]) -> list[Mapping[str, File]] | None:
        """Groups a folder's files into parts that can be read side by side. The default is one.

        `files` is the content of a folder that holds `folder_marker`, by path within it. None says
        that the folder does not have this format after all. A damaged episode ends its part, so
        `skip_bad` loses least if each episode is a part.
        """
        return [files]

    def read_folder(self, files: Mapping[str, File], options: ReadOptions) -> Iterator[Any]:
        """As `read`, for one of the `folder_parts`."""
        raise NotImplementedError(f"{type(self).__name__} has no read_folder method")

    def write_folder(self, open_file: OpenForWriting, shards: Iterable[Shard]) -> None:
        """Writes a whole folder. `open_file(path)` gives a binary stream to use in a `with`."""
        raise NotImplementedError

    def shard_name(self, number: int, count: int) -> str:
        """The name of one of the `count` files that a dataset is written as."""
        return f"part-{number:05d}.{self.name}"

    # A format need not write the methods below. Some of ours do, to yield blocks of columns.

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        """Cuts a file into slices that can be read side by side. By default, one, with `read`."""
        return [self._slice(file.name, file.size, functools.partial(self.read, file))]

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        """As `slices`, for a folder. By default, each of its `folder_parts` with `read_folder`."""
        marker = self.folder_marker or ""
        with parsing(files[marker].name, f"the index of a {self.name} folder"):
            parts = self.folder_parts(files)
        if parts is None:
            return None
        folder = files[marker].name.removesuffix(f"/{marker}")
        return [
            self._slice(
                folder if len(parts) == 1 else f"{folder}, part {number}",
                sum(file.size for file in part.values()),
                functools.partial(self.read_folder, part),
            )
            for number, part in enumerate(parts, 1)
        ]

    def groups(self, files: Sequence[File]) -> list[dict[str, File]]:
        """For a folder format with no marker: groups of these files, each for `folder_slices`."""
        return []

    def check_loose_files(self, files: Sequence[File]) -> None:
        """Warns or raises if these files, which no folder claims, are a part of such a folder."""

    def _slice(
        self, name: str, size: int, read: Callable[[ReadOptions], Iterator[Any]]
    ) -> FileSlice:
        read_blocks = functools.partial(self._read_blocks, name, read)
        return FileSlice(name, self.name, size, read_blocks, not self.yields_steps)

    def _read_blocks(
        self, name: str, read: Callable[[ReadOptions], Iterator[Any]], options: ReadOptions
    ) -> Iterator[Block]:
        """Turns what `read` yields into blocks. A block passes through as it is."""
        episodes = 0
        rows = 0
        with parsing(name, f"a whole {self.name} file"):
            for item in read(options):
                if _is_block(item):
                    yield item
                elif isinstance(item, Episode) == self.yields_steps:
                    raise UserError(
                        f"{type(self).__name__}.read yields a {type(item).__name__}. It must yield "
                        "Episodes, or else set yields_steps = True and yield tables."
                    )
                elif isinstance(item, Episode):
                    episodes += 1
                    yield from skipping(_episode_block(item, name, episodes), options)
                else:
                    table = arrow_tables.as_table(item)
                    yield from arrow_tables.read_table(table, f"{name}, row", rows + 1, options)
                    rows += table.num_rows


def _is_block(item: Any) -> bool:
    if isinstance(item, dict):
        return column_names.FILE in item
    return isinstance(item, Episodes | ReadWarning | Reading)


def _episode_block(episode: Episode, name: str, number: int) -> Iterator[Block]:
    with parsing(f"{name}, episode {number}", "an episode of arrays"):
        yield with_origin(as_block(episode), f"{name}, episode", number)


def zipped(file: File) -> dict[str, int]:
    """The names in this zip archive, with their sizes."""
    with parsing(file.name, "a whole zip archive"), file.open() as stream:
        return {each.filename: each.file_size for each in zipfile.ZipFile(stream).infolist()}


def check_text_can_be_dropped(block: Episodes, layout: str) -> None:
    """Refuses a text observation or action, and warns if a part of the observation is text."""
    for name, spec in block.specs.items():
        if spec.encoding not in ("text", "bytes"):
            continue
        problem = f"{layout} holds numbers, but '{name}' is text"
        if name == "obs" or column_names.root(name) == "action":
            raise UserError(f"{problem}. Write parquet.")
        if column_names.root(name) == "obs":
            warn(f"{problem}, and is left out. To keep it, write parquet.")
