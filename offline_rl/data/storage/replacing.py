"""`Replacement`: new files that take the place of a folder's old ones once all are there."""

import os
import posixpath
import re
import uuid
from collections.abc import Iterator, Mapping

from offline_rl.data.storage.listing import UNFINISHED
from offline_rl.data.storage.store import Storage

_LEFTOVER = re.compile(rf"\.[0-9a-f]{{8}}\.new|{re.escape(UNFINISHED)}")


class Replacement:
    """Write the files into `staging`, and then `commit`."""

    def __init__(self, storage: Storage, target: str) -> None:
        self._storage = storage
        self._target = target
        parent, name = posixpath.split(target)
        unique = uuid.uuid4().hex[:8]
        # On a disk, staging is beside the target, so that it can be renamed. On an object store it
        # is inside, since the credentials may cover only the target.
        hidden = f"{parent}/.{name}.{unique}" if storage.is_local else f"{target}/.{unique}"
        self.staging = f"{hidden}.new"
        self._retired = f"{hidden}.old"
        # What to tell the user if the next step fails.
        self.state = "Nothing there was changed"
        self._keeps_staging = False

    def old_names(self, within: str = "") -> Iterator[str]:
        """The relative paths of the target's files, without an earlier attempt's leftovers."""
        for name, info in self._storage.entries(f"{self._target}/{within}".rstrip("/")).items():
            if _LEFTOVER.fullmatch(name):
                continue
            if info["type"] == "directory" and not info.get("islink"):
                yield from self.old_names(f"{within}{name}/")
            else:
                yield within + name

    def commit(self, names: Mapping[str, str]) -> None:
        """`names` gives each staged file its final name."""
        if self._storage.is_local:
            self._rename(names)
        else:
            self._copy(names)

    def close(self) -> None:
        if not self._keeps_staging:
            self._storage.discard_folder(self.staging)

    def _rename(self, names: Mapping[str, str]) -> None:
        for staged, final in names.items():
            os.rename(f"{self.staging}/{staged}", f"{self.staging}/{final}")
        if self._storage.entries(self._target):
            os.rename(self._target, self._retired)
            self.state = f"What was there is in {self._retired}"
        os.rename(self.staging, self._target)
        self._storage.discard_folder(self._retired)

    def _copy(self, names: Mapping[str, str]) -> None:
        """A store changes one file at a time, so a marker keeps readers out until that is over."""
        storage = self._storage
        outdated = set(self.old_names()) - set(names.values())
        marker = f"{self._target}/{UNFINISHED}"
        self._keeps_staging = True
        self.state = f"All of the new data is in {self.staging}. Write it again with --overwrite"
        storage.put(marker, b"unfinished")
        for staged, final in names.items():
            storage.make_folder(posixpath.dirname(f"{self._target}/{final}"))
            storage.copy(f"{self.staging}/{staged}", f"{self._target}/{final}")
        for name in outdated:
            storage.remove(f"{self._target}/{name}")
        storage.remove(marker)
        self._keeps_staging = False
