"""The folders that `prepare` writes."""

import dataclasses
import posixpath
from collections.abc import Iterator, Mapping, Sequence

from offline_rl.core.errors import DataError
from offline_rl.data.blocks import Block, FileSlice, ReadWarning
from offline_rl.data.formats.base import Format
from offline_rl.data.options import ReadOptions
from offline_rl.data.prepared.folder import PreparedFolder, as_one
from offline_rl.data.prepared.manifest import FORMAT_NAME, MANIFEST, SHARD_NAME, ShardInfo
from offline_rl.data.storage.files import File


class Prepared(Format):
    """The manifest says which shards there are, so that a missing one is an error."""

    name = FORMAT_NAME
    folder_marker = MANIFEST
    # The reading options were applied when preparing. `shift`, for one, would be applied twice.
    options = ()

    def folder_slices(
        self, files: Mapping[str, File], options: ReadOptions
    ) -> list[FileSlice] | None:
        marker = files[MANIFEST]
        # A user's own log may have the manifest's name.
        if not any(map(SHARD_NAME.fullmatch, files)):
            return None
        path = posixpath.dirname(marker.path)
        folder = PreparedFolder.open(marker.storage, path, posixpath.dirname(marker.name))
        manifest = folder.manifest
        if manifest.parts is None:
            raise DataError(
                f"{folder.name} is not fully prepared. Run prepare again as before, which goes on "
                "where it stopped."
            )
        return [
            FileSlice(
                f"{folder.name}/{shard.name}",
                self.name,
                shard.nbytes,
                ShardReader(folder, shard, manifest.all_warnings if number == 0 else ()),
                whole_episodes=True,
                spaces=manifest.spaces,
                reading=manifest.reading,
                episodes=shard.episodes,
            )
            for number, shard in enumerate(manifest.shards)
        ]


@dataclasses.dataclass(frozen=True)
class ShardReader:
    folder: PreparedFolder
    shard: ShardInfo
    # The warnings from reading the original data. Only the first shard's reader has them.
    warnings: Sequence[ReadWarning]

    def __call__(self, options: ReadOptions) -> Iterator[Block]:
        yield from self.warnings
        yield from self.folder.read(self.shard, options)


def folders_of(slices: Sequence[FileSlice]) -> tuple[PreparedFolder, ...]:
    """The slices' prepared folders. Empty unless every slice is a shard, and all are alike."""
    readers = [each.read for each in slices if isinstance(each.read, ShardReader)]
    folders = tuple(dict.fromkeys(reader.folder for reader in readers))
    return as_one(folders, has_other_data=len(readers) < len(slices))
