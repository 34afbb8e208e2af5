"""`Manifest`: the list of a prepared folder's shards, and of what was done to make them."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, NotRequired

from typing_extensions import TypedDict

from offline_rl.core import documents
from offline_rl.core.documents import Count, Versioned
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.serialization import Described
from offline_rl.core.specs import SpaceJson, Spaces, spaces_from_json, spaces_to_json
from offline_rl.core.version import VERSION
from offline_rl.data.blocks import ReadWarning
from offline_rl.data.reading import Reading, ReadingJson

MANIFEST = "prepared.json"
FORMAT_VERSION = 1
FORMAT_NAME = "offline-rl-prepared"
SHARD_NAME = re.compile(r"[0-9a-f]{8}-[\w-]+\.arrow", re.ASCII)
# Raise this when a change makes a reader or a built-in connector give other values, so that what
# the cache holds from before is not used. Each release has other keys anyway.
CACHE_VERSION = 5


def key_of(*parts: Any) -> str:
    """A cache key: a hash of these values, and of the versions."""
    text = json.dumps([VERSION, CACHE_VERSION, *parts], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class _ShardJson(TypedDict):
    name: str
    nbytes: Count
    crc32: Count
    episodes: Count
    rows: Count


class _WarningJson(TypedDict):
    message: str
    skipped: Count


class PartJson(TypedDict):
    shards: list[_ShardJson]
    warnings: list[_WarningJson]
    span: NotRequired[tuple[Count, Count] | None]
    episodes: NotRequired[Count | None]


class _SourceJson(TypedDict):
    description: str
    format: str
    size: Count
    extent: NotRequired[Count | None]


class _ManifestJson(TypedDict):
    key: str
    source: _SourceJson
    connectors: list[Described]
    later_connectors: list[Described]
    spaces: dict[str, SpaceJson]
    reading: ReadingJson
    fill: Literal["mean", "zero"] | None
    kinds: dict[str, str]
    turned: dict[str, tuple[str, Literal[2, 3]]]
    examples: PartJson
    parts: list[PartJson] | None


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
            raise MalformedError(f"{fields['name']!r} is no name of a shard")
        return ShardInfo(*(fields[name] for name in ShardInfo._fields))


class Part(NamedTuple):
    """The shards and warnings that came from one partition of the source."""

    shards: list[ShardInfo]
    warnings: list[ReadWarning]
    # The partition's entry of `Source.spans`.
    span: tuple[int, int] | None = None
    # How many episodes reading it gave.
    episodes: int | None = None

    def to_json(self) -> dict[str, Any]:
        return {
            "shards": [shard._asdict() for shard in self.shards],
            "warnings": [dataclasses.asdict(warning) for warning in self.warnings],
            "span": self.span,
            "episodes": self.episodes,
        }

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Part":
        shards = [ShardInfo.from_json(shard) for shard in fields["shards"]]
        warnings = [ReadWarning(each["message"], each["skipped"]) for each in fields["warnings"]]
        return Part(shards, warnings, fields.get("span"), fields.get("episodes"))


@dataclasses.dataclass(frozen=True)
class Manifest:
    """It is written when preparing starts, and again with `parts` when all of them are there."""

    # A hash of the source files, the reading options and the connectors.
    key: str
    # From here to `kinds`, the fields describe the source and how it was read.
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
    # For each column of pictures that is stored as `[C, H, W]`: the name of the stage that does
    # that transposition, and the axes that users see, 2 for `[H, W]` or 3 for `[H, W, C]`.
    turned: Mapping[str, tuple[str, int]]
    # A few steps, as they are stored and as the source had them.
    example: ShardInfo
    source_example: ShardInfo
    # The warnings from the first pass over the source.
    warnings: list[ReadWarning]
    # The end of the last of `Source.spans`, to check that the parts cover the whole source.
    extent: int | None
    parts: list[Part] | None = None

    def __post_init__(self) -> None:
        """A finished manifest has each episode once: its parts tile the source, with no gap."""
        if len({shard.name for shard in self.shards}) < len(self.shards):
            raise MalformedError("it lists a shard twice")
        if self.parts is None or self.extent is None:
            return
        reached = 0
        for number, part in enumerate(self.parts):
            if part.span is None or part.span[0] != reached:
                raise MalformedError(f"part {number} does not start where the one before stops")
            if part.episodes != sum(shard.episodes for shard in part.shards):
                raise MalformedError(f"the shards of part {number} lack some of its episodes")
            reached = part.span[1]
        if reached != self.extent:
            raise MalformedError("its last parts are missing")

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
            "source": {
                "description": self.description,
                "format": self.format,
                "size": self.size,
                "extent": self.extent,
            },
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
            fields = documents.from_json(Versioned, text)
            if fields["version"] == FORMAT_VERSION:
                return Manifest._from_json(documents.checked(_ManifestJson, fields))
        except MalformedError as error:
            raise DataError(f"{place} is damaged: {error}. Prepare the data again.") from error
        raise DataError(
            f"{place} is in version {fields['version']!r} of the prepared format, and this release "
            f"reads version {FORMAT_VERSION}. Upgrade offline-rl, or prepare the data again."
        )

    @staticmethod
    def _from_json(fields: Mapping[str, Any]) -> "Manifest":
        examples = Part.from_json(fields["examples"])
        source, parts = fields["source"], fields["parts"]
        if len(examples.shards) != 2 or not re.fullmatch(r"[0-9a-f-]+", fields["key"]):
            raise MalformedError("expected a key and two examples")
        return Manifest(
            key=fields["key"],
            description=source["description"],
            format=source["format"],
            size=source["size"],
            spaces=spaces_from_json(fields["spaces"]),
            reading=Reading.from_json(fields["reading"]),
            fill=fields["fill"],
            kinds=fields["kinds"],
            connectors=fields["connectors"],
            later_connectors=fields["later_connectors"],
            turned=fields["turned"],
            example=examples.shards[0],
            source_example=examples.shards[1],
            warnings=examples.warnings,
            extent=source.get("extent"),
            parts=None if parts is None else [Part.from_json(part) for part in parts],
        )
