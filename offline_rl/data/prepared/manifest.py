"""`Manifest`: the list of a prepared folder's shards, and of what was done to make them."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from offline_rl.core.errors import DataError
from offline_rl.core.specs import Spaces, spaces_from_json, spaces_to_json
from offline_rl.core.version import VERSION
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.reading import Reading

MANIFEST = "prepared.json"
FORMAT_VERSION = 1
FORMAT_NAME = "offline-rl-prepared"
SHARD_NAME = re.compile(r"[0-9a-f]{8}-[\w-]+\.arrow", re.ASCII)
_CODE_THAT_PREPARES = ("kernels", "core", "data", "connectors", "loader/preparing")


def key_of(*parts: Any) -> str:
    """A cache key: a hash of these values, and of the code that prepares data."""
    text = json.dumps([_code_checksum(), FORMAT_VERSION, *parts], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def _code_checksum() -> str:
    """Hashes the source files, since in a clone a reader can change while the version does not."""
    package = Path(__file__).parents[2]
    checksum = hashlib.sha256(VERSION.encode())
    for folder in _CODE_THAT_PREPARES:
        for file in sorted((package / folder).rglob("*.py")):
            checksum.update(file.read_bytes())
    return checksum.hexdigest()


class ShardInfo(NamedTuple):
    """One file, and what it holds."""

    name: str
    nbytes: int
    crc32: int
    episodes: int
    # The number of observations.
    rows: int

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "ShardInfo":
        if not SHARD_NAME.fullmatch(fields["name"]):
            raise ValueError(f"{fields['name']!r} is no name of a shard")
        return ShardInfo(fields["name"], *(int(fields[name]) for name in ShardInfo._fields[1:]))


class Part(NamedTuple):
    """All that one partition of the source gave."""

    shards: list[ShardInfo]
    warnings: list[ReadWarning]

    def to_json(self) -> dict[str, Any]:
        return {
            "shards": [shard._asdict() for shard in self.shards],
            "warnings": [dataclasses.asdict(warning) for warning in self.warnings],
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Part":
        warnings = [ReadWarning(str(w["message"]), int(w["skipped"])) for w in fields["warnings"]]
        return Part([ShardInfo.from_json(shard) for shard in fields["shards"]], warnings)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """It is written when preparing starts, and again with `parts` when all of them are there."""

    # Stands for the source files, the reading options and the connectors.
    key: str
    # Of the source.
    description: str
    format: str
    size: int
    spaces: Spaces
    reading: Reading
    fill: str | None
    kinds: Mapping[str, str]
    # The connectors that were baked in, as a checkpoint describes them.
    connectors: list[dict[str, Any]]
    # The user's connectors after those, which could not be baked in.
    later_connectors: list[dict[str, Any]]
    # For the pictures that are stored channels first: the stage that would turn them so, and their
    # number of axes as users see them.
    turned: Mapping[str, tuple[str, int]]
    # A few steps, as they are stored and as the source had them.
    example: ShardInfo
    source_example: ShardInfo
    # The findings of indexing.
    warnings: list[ReadWarning]
    parts: list[Part] | None = None

    @property
    def shards(self) -> list[ShardInfo]:
        return [shard for part in self.parts or () for shard in part.shards]

    @property
    def is_only_decoded(self) -> bool:
        """Whether the shards hold the source's own values, and bring no chain."""
        names = {connector.get("name") for connector in self.connectors}
        return names <= {"offline_rl.DecodePNG"} and not self.later_connectors

    @property
    def all_warnings(self) -> list[ReadWarning]:
        of_parts = [warning for part in self.parts or () for warning in part.warnings]
        return [*self.warnings, *of_parts]

    def to_text(self) -> str:
        fields = {
            "format": FORMAT_NAME,
            "version": FORMAT_VERSION,
            "key": self.key,
            "source": {"description": self.description, "format": self.format, "size": self.size},
            "connectors": self.connectors,
            "later_connectors": self.later_connectors,
            "spaces": spaces_to_json(self.spaces),
            "reading": self.reading.to_json(),
            "fill": self.fill,
            "kinds": dict(self.kinds),
            "turned": dict(self.turned),
            "examples": Part([self.example, self.source_example], self.warnings).to_json(),
            "parts": None if self.parts is None else [part.to_json() for part in self.parts],
        }
        return json.dumps(fields, indent=1)

    @staticmethod
    def from_text(text: bytes, place: str) -> "Manifest":
        try:
            fields = json.loads(text)
            if fields["version"] == FORMAT_VERSION:
                return Manifest._from_json(fields)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise DataError(
                f"{place} is damaged ({type(error).__name__}: {error}). Prepare the data again."
            ) from error
        raise DataError(
            f"{place} is in version {fields['version']!r} of the prepared format, and this release "
            f"reads version {FORMAT_VERSION}. Upgrade offline-rl, or prepare the data again."
        )

    @staticmethod
    def _from_json(fields: Mapping[str, Any]) -> "Manifest":
        examples = Part.from_json(fields["examples"])
        parts = fields["parts"]
        if not re.fullmatch(r"[0-9a-f-]+", fields["key"]):
            raise ValueError("its key is not one of ours")
        return Manifest(
            key=fields["key"],
            description=str(fields["source"]["description"]),
            format=str(fields["source"]["format"]),
            size=int(fields["source"]["size"]),
            spaces=spaces_from_json(fields["spaces"]),
            reading=Reading.from_json(fields["reading"]),
            fill=fields["fill"],
            kinds=dict(fields["kinds"]),
            connectors=list(fields["connectors"]),
            later_connectors=list(fields["later_connectors"]),
            turned={name: (stage, int(axes)) for name, (stage, axes) in fields["turned"].items()},
            example=examples.shards[0],
            source_example=examples.shards[1],
            warnings=examples.warnings,
            parts=None if parts is None else [Part.from_json(part) for part in parts],
        )
