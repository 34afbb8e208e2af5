"""`FolderWriter`: writes shards as they come, so that a killed run can go on where it was."""

import contextlib
import dataclasses
import json
import math
import re
from pathlib import Path

from isal import isal_zlib

from offline_rl.core import documents
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.limits import format_size
from offline_rl.data.prepared import cache, shards
from offline_rl.data.prepared.folder import PreparedFolder
from offline_rl.data.prepared.manifest import (
    MANIFEST,
    SHARD_NAME,
    Manifest,
    Part,
    PartJson,
    ShardInfo,
)
from offline_rl.data.storage.store import LOCAL, Storage

LOCK = ".preparing"
# Free space is checked again after this many bytes, since others write to the disk too.
_ROOM_TRUSTED = 2**27
# What a killed run leaves behind: records of its finished parts, and half-written files.
_LEFTOVER = re.compile(r"\.[0-9a-f]{8}-\d+-of-\d+\.json|\.[0-9a-f]+\.partial")


def is_ours(name: str) -> bool:
    return name in (MANIFEST, LOCK) or any(each.fullmatch(name) for each in (SHARD_NAME, _LEFTOVER))


@dataclasses.dataclass
class FolderWriter:
    """Writes a prepared folder. File names start with the key, so old data lasts until `finish`."""

    storage: Storage
    path: str
    name: str
    key: str
    # Set if the folder is an entry of the cache.
    entry: cache.Entry | None = None
    # The bytes that may be written before free space is checked again.
    _room: float = 0

    @staticmethod
    def in_cache(entry: cache.Entry, key: str) -> "FolderWriter":
        return FolderWriter(LOCAL, str(entry.path), str(entry.path), key, entry)

    @property
    def _prefix(self) -> str:
        return self.key[-8:]

    def exclusively(self) -> contextlib.AbstractContextManager[None]:
        """Locks a local folder, so that a second run waits and then finds the work done."""
        with self._blamed():
            self.storage.make_folder(self.path)
        if self.storage.is_local:
            return cache.exclusively(Path(self.path, LOCK))
        return contextlib.nullcontext()

    def present(self) -> PreparedFolder | None:
        """What the folder holds, finished or not, if its manifest can be read."""
        with contextlib.suppress(FileNotFoundError, DataError):
            return PreparedFolder.open(self.storage, self.path, self.name, self.entry)
        return None

    def make_room(self, nbytes: float) -> None:
        """Raises `NoRoomError` unless this much more can be written."""
        free = math.inf
        if self.entry is not None:
            free = cache.make_room(nbytes, self.entry)
        elif self.storage.is_local:
            free = cache.free_disk(Path(self.path))
            if nbytes > free:
                raise cache.NoRoomError(
                    f"The prepared data needs about {format_size(nbytes)} more in {self.name}, "
                    f"where the disk has {format_size(free)} to spare. Free some space, choose "
                    "another --out, or make pictures smaller with --resize."
                )
        self._room = min(free, nbytes + _ROOM_TRUSTED)

    def begin(
        self, manifest: Manifest, spans: list[tuple[int, int]], repairs: bool
    ) -> dict[int, Part]:
        """Gives the parts with these `spans` that an earlier run finished, if they are sound.

        With `repairs`, the sound parts of a folder that was complete are reused too.
        """
        present = self.present()
        count = len(spans)
        parts = {}
        if present is None or present.manifest.parts is None:
            self._put(MANIFEST, manifest.to_text().encode())
        elif repairs and (present.manifest.key, len(present.manifest.parts)) == (self.key, count):
            parts = dict(enumerate(present.manifest.parts))
        for name in self.names():
            if match := re.fullmatch(rf"\.{self._prefix}-(\d+)-of-{count}\.json", name):
                text = self.storage.read(f"{self.path}/{name}")
                with contextlib.suppress(MalformedError):
                    parts[int(match[1])] = Part.from_json(documents.from_json(PartJson, text))
        folder = PreparedFolder(self.storage, self.path, self.name, manifest)
        return {
            number: parts[number]
            for number, span in enumerate(spans)
            if number in parts
            and parts[number].span == span
            and all(map(folder.is_sound, parts[number].shards))
        }

    def write_shard(self, label: str, block: Episodes) -> ShardInfo:
        name = f"{self._prefix}-{label}.arrow"
        if block.nbytes > self._room:
            self.make_room(block.nbytes)
        nbytes = crc32 = 0
        with self._blamed(), self.storage.writing(f"{self.path}/{name}") as stream:
            for piece in shards.to_pieces(block):
                nbytes += stream.write(piece)
                crc32 = isal_zlib.crc32(piece, crc32)
        self._room -= nbytes
        return ShardInfo(name, nbytes, crc32, len(block), int(block.obs_offsets[-1]))

    def finish_part(self, number: int, count: int, part: Part) -> None:
        self._put(f".{self._prefix}-{number}-of-{count}.json", json.dumps(part.to_json()).encode())

    def finish(self, manifest: Manifest) -> PreparedFolder:
        """Writes the full manifest, and then removes what it does not list."""
        self._put(MANIFEST, manifest.to_text().encode())
        listed = [*manifest.shards, manifest.example, manifest.source_example]
        self.remove_all_but({MANIFEST, *(shard.name for shard in listed)})
        return PreparedFolder(self.storage, self.path, self.name, manifest, self.entry)

    def remove_all_but(self, kept: set[str]) -> None:
        for name in set(filter(is_ours, self.names())) - kept - {LOCK}:
            self.storage.remove(f"{self.path}/{name}")

    def names(self) -> list[str]:
        return list(self.storage.entries(self.path))

    def _blamed(self) -> contextlib.AbstractContextManager[None]:
        return cache.writing(None if self.entry else self.name)

    def _put(self, name: str, content: bytes) -> None:
        with self._blamed():
            # Each shard has a checksum, so one that a power cut damaged is found and made again.
            self.storage.put(f"{self.path}/{name}", content, durable=False)
