"""`Format`: the base class of every file format, ours and users'."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, ClassVar, NamedTuple

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.episodes import Episode, Episodes
from offline_rl.core.errors import MalformedError, UserError
from offline_rl.core.specs import Spaces
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block, FileSlice, ReadWarning, with_origin
from offline_rl.data.layouts import arrow_tables
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.storage.files import File
from offline_rl.data.tables import scalars, values

HEAD_BYTES = 2**14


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
    layout: str | None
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
    # For a format that is a whole folder: the path of a file that such a folder always holds.
    folder_marker: ClassVar[str | None] = None
    # For one that is written as a whole folder: the path of one file of each kind.
    _folder_files: ClassVar[tuple[str, ...]] = ()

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

    def slices(self, file: File, head: bytes, options: ReadOptions) -> list[FileSlice]:
        """The parts of a file that can be read on their own. By default, all of it with `read`."""
        read = functools.partial(self._read_blocks, file)
        return [FileSlice(file.name, self.name, file.size, read, not self.yields_steps)]

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        """For a format that is a whole folder: its slices, or None if this is not such a folder.

        `files` is the folder's content, by path within it. Only a folder that holds a file named
        `folder_marker` is offered.
        """
        return None

    def shard_name(self, number: int, count: int) -> str:
        """The name of one of the `count` files that a dataset is written as."""
        return f"part-{number:05d}.{self.name}"

    def _write_folder(self, open_file: Any, shards: Iterable[Shard]) -> None:
        """Writes a whole folder. `open_file` gives a stream for a path within it."""
        raise NotImplementedError

    def _read_blocks(self, file: File, options: ReadOptions) -> Iterator[Block]:
        """Turns what `read` yields into blocks. Our own formats yield blocks already."""
        episodes = 0
        rows = 0
        with parsing(file.name, f"a whole {self.name} file"):
            for item in self.read(file, options):
                if _is_block(item):
                    yield item
                elif isinstance(item, Episode) == self.yields_steps:
                    raise UserError(
                        f"{type(self).__name__}.read yields a {type(item).__name__}. It must yield "
                        "Episodes, or else set yields_steps = True and yield tables."
                    )
                elif isinstance(item, Episode):
                    episodes += 1
                    yield from skipping(_episode_block(item, file, episodes), options)
                else:
                    table = arrow_tables.as_table(item)
                    yield from arrow_tables.read_table(
                        table, f"{file.name}, row", rows + 1, options
                    )
                    rows += table.num_rows


def _is_block(item: Any) -> bool:
    if isinstance(item, dict):
        return column_names.FILE in item
    return isinstance(item, Episodes | ReadWarning | Reading)


def _episode_block(episode: Episode, file: File, number: int) -> Iterator[Block]:
    with parsing(f"{file.name}, episode {number}", "an episode of arrays"):
        yield with_origin(_as_columns(episode), f"{file.name}, episode", number)


def _as_columns(episode: Episode) -> Episodes:
    """Unlike `Episodes.from_episode`, this keeps encoded images and text as Arrow columns."""
    named = {**episode.extras, "obs": episode.obs, "action": episode.actions}
    if episode.rewards is not None:
        named["reward"] = np.asarray(episode.rewards)
    columns: dict[str, Any] = {}
    for name, rows in named.items():
        try:
            columns |= values.to_columns(name, rows)
            if name == "reward":
                columns[name] = scalars.to_scalars(columns[name])
        except MalformedError as error:
            raise MalformedError(f"'{name}': {error}") from error
    terminated = bool(episode.terminated)
    truncated = bool(episode.truncated)
    return Episodes.single(columns, episode.id, terminated, truncated, episode.first_step)
