"""`PreparedFolder`: reads prepared shards, and copies remote ones to this node once."""

import contextlib
import dataclasses
import functools
import mmap
import os
import resource
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa
from isal import isal_zlib

from offline_rl.core import columns as cols
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, UserError, is_system_fault
from offline_rl.core.packed_rows import OpenFile
from offline_rl.core.process import ProcessChange
from offline_rl.data.options import Packing, ReadOptions
from offline_rl.data.prepared import cache, shards
from offline_rl.data.prepared.manifest import MANIFEST, Manifest, ShardInfo, key_of
from offline_rl.data.storage.store import LOCAL, Storage
from offline_rl.execution.engines import Engine

_CHECKED_AT_ONCE = 2**20
# The shards whose checksum this process has verified, by inode, change times and checksum.
_sound: set[tuple[int, ...]] = set()


@dataclasses.dataclass(frozen=True, eq=False)
class PreparedFolder:
    """A folder of prepared shards, with its manifest. Shards are checked as they are read."""

    storage: Storage
    path: str
    # As the user would write it, for messages.
    name: str
    manifest: Manifest
    # Set if the folder is an entry of the cache.
    entry: cache.Entry | None = None

    @staticmethod
    def open(
        storage: Storage, path: str, name: str, entry: cache.Entry | None = None
    ) -> "PreparedFolder":
        text = storage.read(f"{path}/{MANIFEST}")
        manifest = Manifest.from_text(text, f"{name}/{MANIFEST}")
        return PreparedFolder(storage, path, name, manifest, entry)

    @staticmethod
    def in_cache(entry: cache.Entry) -> "PreparedFolder | None":
        """None unless the entry holds a sound manifest, with every part listed."""
        with contextlib.suppress(OSError, DataError):
            folder = PreparedFolder.open(LOCAL, str(entry.path), str(entry.path), entry)
            if folder.manifest.parts is not None:
                return folder
        return None

    @property
    def is_local(self) -> bool:
        return self.storage.is_local

    @property
    def nbytes(self) -> int:
        return sum(shard.nbytes for shard in self.manifest.shards)

    @functools.cached_property
    def identity(self) -> str:
        """A key that changes with the shards' checksums, and so with their content."""
        return key_of(self.manifest.key, self.manifest.shards)

    def node_entry(self) -> cache.Entry:
        """Where this node keeps its copies of the shards, and the statistics fitted on them."""
        return _node_entry(self)

    def is_sound(self, shard: ShardInfo) -> bool:
        try:
            self._content(shard, None)
        except DataError:
            return False
        return True

    def is_whole(self) -> bool:
        manifest = self.manifest
        listed = [manifest.example, manifest.source_example, *manifest.shards]
        with ThreadPoolExecutor(Engine().threads) as pool:
            return manifest.parts is not None and all(pool.map(self.is_sound, listed))

    def example(self) -> Episodes:
        """A few steps, as they are stored."""
        return self._block(self.manifest.example, None)

    def source_example(self) -> Episodes:
        """The same steps before any connector."""
        return self._block(self.manifest.source_example, None)

    def presented(self, block: Episodes) -> Episodes:
        """The block as users see it: not compressed, and with the channels of pictures last."""
        columns = {name: cols.unpacked(column) for name, column in block.columns.items()}
        for name, (_, axes) in self.manifest.turned.items():
            pictures = columns[name]
            columns[name] = pictures[:, 0] if axes == 2 else np.moveaxis(pictures, 1, -1)
        return block.replace(columns=columns, baked={})

    def read(self, shard: ShardInfo, options: ReadOptions) -> Iterator[Episodes]:
        block = self._block(shard, options.packing)
        if options.packing is None:
            row_bytes = sum(spec.nbytes for spec in block.specs.values())
            yield from map(self.presented, block.in_blocks(options.block_bytes // row_bytes))
        else:
            # Pictures stay channels first, so the stage that transposes them is marked as baked.
            turned = self.manifest.turned
            yield block.replace(baked={name: (stage,) for name, (stage, _) in turned.items()})

    def packed(self, shard: ShardInfo, packing: Packing | None) -> Episodes:
        """The shard as it is stored: after the baked connectors, with frames still compressed."""
        return self._block(shard, packing or Packing())

    def _block(self, shard: ShardInfo, packing: Packing | None) -> Episodes:
        content, file = self._content(shard, packing)
        try:
            mapped_file = file if packing and packing.mapped else None
            block = shards.from_bytes(content, mapped_file, is_own=self.entry is not None)
        except (ValueError, LookupError, TypeError, AttributeError, OSError) as error:
            raise self._lost(shard, f"is damaged ({error})") from error
        if (len(block), block.obs_offsets[-1]) != (shard.episodes, shard.rows):
            raise self._lost(shard, "does not hold the episodes that the manifest lists")
        return block

    def _content(self, shard: ShardInfo, packing: Packing | None) -> tuple[Any, OpenFile | None]:
        """The shard's checked bytes, and the local file that holds them if there is one."""
        path = f"{self.path}/{shard.name}"
        try:
            if self.is_local and (os.path.exists(self.path) or not (packing and packing.fetch)):
                return self._mapped(path, shard)
            if packing is None or not (packing.copies or self.is_local):
                return pa.py_buffer(self._downloaded(shard, None)), None
            return self._mapped(self._copy(shard, packing), shard)
        except FileNotFoundError as error:
            raise self._lost(shard, "is missing") from error
        except OSError as error:
            if not is_system_fault(error):
                raise self._lost(shard, f"cannot be read ({error})") from error
            raise DataError(
                f"{self.name}/{shard.name} cannot be read here ({error}). Mend that, and try again."
            ) from error

    def _mapped(self, path: str, shard: ShardInfo) -> tuple[pa.Buffer, OpenFile]:
        with contextlib.ExitStack() as while_open:
            while_open.enter_context(_many_open_files)
            file = OpenFile(os.open(path, os.O_RDONLY), f"{self.name}/{shard.name}", self.entry)
            weakref.finalize(file, while_open.pop_all().close)
        if not _matches(file.descriptor, shard):
            raise self._lost(shard, "does not match its checksum")
        return pa.py_buffer(mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)), file

    def _downloaded(self, shard: ShardInfo, packing: Packing | None) -> bytes:
        path = f"{self.path}/{shard.name}"
        fetch = packing.fetch if packing and self.is_local else None
        content: bytes = (fetch or self.storage.read)(path)
        if (len(content), isal_zlib.crc32(content)) != (shard.nbytes, shard.crc32):
            raise self._lost(shard, "does not match its checksum")
        return content

    def _copy(self, shard: ShardInfo, packing: Packing) -> str:
        """The path of this node's copy. One learner downloads it while the others wait."""
        entry = self.node_entry()
        copy = entry.path / shard.name
        with cache.exclusively(entry.path / ".copying"):
            with contextlib.suppress(FileNotFoundError), copy.open("rb") as present:
                if _matches(present.fileno(), shard):
                    return str(copy)
            cache.make_room(shard.nbytes, entry)
            content = self._downloaded(shard, packing)
            with cache.writing():
                LOCAL.put(str(copy), content, durable=False)
        return str(copy)

    def _lost(self, shard: ShardInfo, problem: str) -> DataError:
        advice = "Run prepare again as before, which remakes only what is lost."
        if self.entry is not None:
            advice = "Run again, which remakes it."
        return DataError(f"The prepared shard {self.name}/{shard.name} {problem}. {advice}")


def as_one(folders: Sequence[PreparedFolder], has_other_data: bool) -> tuple[PreparedFolder, ...]:
    """The folders, if their shards can be sampled together. If not, `()`: read them as files."""
    signatures = [_signature(folder) for folder in folders]
    if not has_other_data and all(each == signatures[0] for each in signatures):
        return tuple(folders)
    for folder in folders:
        if not folder.manifest.is_only_decoded:
            raise UserError(
                f"{folder.name} was prepared with connectors, and the data that it is joined with "
                "was not prepared alike. Prepare them together, or join their sources."
            )
    return ()


def _signature(folder: PreparedFolder) -> tuple[Any, ...]:
    """The specs and connectors, which are equal for folders that were prepared alike."""
    example = folder.example()
    connectors = folder.manifest.connectors, folder.manifest.later_connectors
    return example.specs, example.baked, folder.source_example().specs, connectors


@functools.lru_cache(maxsize=4)
def _node_entry(folder: PreparedFolder) -> cache.Entry:
    """Cached here, since a folder that was sent to another node cannot bring its entry along."""
    if folder.entry is not None and folder.entry.path.exists():
        return folder.entry
    return cache.entry(f"for-{folder.identity}", f"for {folder.name}")


def _matches(descriptor: int, shard: ShardInfo) -> bool:
    """Whether the open file has the shard's size and checksum."""
    status = os.fstat(descriptor)
    state = (status.st_dev, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, shard.crc32)
    if status.st_size != shard.nbytes:
        return False
    if state not in _sound:
        crc = 0
        piece = memoryview(bytearray(_CHECKED_AT_ONCE))
        for start in range(0, shard.nbytes, len(piece)):
            count = os.preadv(descriptor, [piece], start)
            crc = isal_zlib.crc32(piece[:count], crc)
        if crc != shard.crc32:
            return False
        _sound.add(state)
    return True


@ProcessChange
def _many_open_files() -> Iterator[None]:
    """Mapped data keeps every shard open, and the usual soft limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        wanted = 2**16 if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
