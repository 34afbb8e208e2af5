"""The declared shapes of a run's JSON files. Fields of our classes follow their annotations."""

import base64
from typing import Annotated, Any, Literal, NotRequired

from annotated_types import Interval, MinLen, Predicate
from typing_extensions import TypedDict

from offline_rl.core.documents import Count, Positive
from offline_rl.core.serialization import Described
from offline_rl.core.specs import NumberType, Shape, SpaceJson, SpecJson
from offline_rl.data.reading import ReadingJson

VERSION = 2


class _Algorithm(TypedDict):
    name: str
    fields: dict[str, Any]


class _ActingConnector(Described):
    decodes: bool


class _Frozen(TypedDict):
    weights: list[str]
    modules: list[str]


class _OwnEncoder(TypedDict):
    name: str
    fields: dict[str, Any] | None
    origin: NotRequired[dict[str, Any]]
    frozen: NotRequired[_Frozen]


class _Model(TypedDict):
    encoder: str | _OwnEncoder
    convs: list[list[Count]] | None
    hidden: list[Positive] | None
    memory: str | None
    memory_size: Positive


class _Vocabulary(TypedDict):
    labels: list[str] | list[int | float | bool]
    shape: Shape
    dtype: NumberType | Literal["str"]
    is_one_hot: bool
    has_others: bool


class _Features(TypedDict):
    reading: ReadingJson
    labels: dict[str, _Vocabulary]
    fills: bool
    texts: list[str]


class _Network(TypedDict):
    kind: Literal["policy", "value", "q", "distance_value", "distance_q"]
    squashed: NotRequired[bool]
    head: NotRequired[Described | None]
    outputs: NotRequired[Positive | None]
    layer_norm: NotRequired[bool]


class _Policy(TypedDict):
    connectors: list[_ActingConnector | None]
    inputs: dict[str, SpecJson]
    model: _Model
    actions: dict[str, SpaceJson]
    networks: dict[str, _Network]
    critics: dict[str, _Network]
    rule: Described
    conditions: list[str]
    env: str | None
    env_actions: dict[str, SpaceJson]
    env_observations: dict[str, SpecJson]
    normalized_actions: bool
    allowed_actions: Annotated[list[bool], MinLen(1)] | None
    features: _Features
    chunk: Positive | None
    play: Positive


class ReadOptions(TypedDict, total=False):
    columns: dict[str, str | list[str]]
    kinds: dict[str, str]
    fill: str | None
    decimal: str | None
    suspect_rows: str
    episode_ids: str
    time_limit: Positive | None
    ends: str
    newest_first: bool
    time_axis: int | None
    shift: dict[str, str]
    pictures: str | None
    policy: str | int | None
    split: str | None
    shift_rewards: bool
    skip_bad: bool


class _Read(ReadOptions):
    path: Annotated[list[str], MinLen(1)]
    engine: Literal["auto", "local", "ray"]
    shards: int | list[int] | None


class _Mix(TypedDict):
    mix: list["_Read | _Mix"]
    weights: list[float]


class _Data(TypedDict):
    description: str
    episodes: Positive
    steps: Positive
    reward_sum: float
    read: _Read | _Mix | None
    options: ReadOptions
    reading: ReadingJson


class _Settings(TypedDict):
    env: str | None
    scaling: dict[str, Any] | None


class RunConfig(TypedDict):
    """`config.json`."""

    version: Literal[2]
    policy: _Policy
    algorithm: _Algorithm
    connectors: list[Described]
    settings: _Settings
    data: _Data
    warm_start: NotRequired[str]
    # The steps that a `gamma` of None looks ahead.
    horizon: NotRequired[Annotated[int, Interval(ge=1)]]


# A `position` for resident and mapped data, and the other keys for a stream.
Cursor = TypedDict(
    "Cursor",
    {
        "position": Count,
        "order": list[Count],
        "pass": Count,
        "progress": tuple[Count, Count],
        "window": Count,
        "used": Count,
    },
    total=False,
)


def _is_base64_of_hashes(text: str) -> bool:
    return len(base64.b64decode(text, validate=True)) % 8 == 0


class _Sketch(TypedDict):
    hashes: Annotated[str, Predicate(_is_base64_of_hashes)]
    by_id: bool
    is_whole: bool


class CheckpointManifest(RunConfig):
    """`checkpoint.json`."""

    step: Count
    cursor: Cursor
    trained_on: NotRequired[_Sketch]
    files: dict[str, str]


class AutoRecord(TypedDict):
    """The keys of `auto.json` that are needed to resume a stopped search."""

    algorithm: Described
    read: _Read | _Mix | None
    settings: dict[str, Any]
    unsaved: list[str]
    updates: NotRequired[dict[str, Count]]


class Best(TypedDict):
    """`best.json`."""

    step: Count


class Step(TypedDict):
    """What each line of `metrics.jsonl` has besides its metrics."""

    step: Count


Metrics = dict[str, int | float | None]


class Claim(TypedDict):
    """A lease on a folder."""

    owner: str
    until: Annotated[float, Interval(ge=0)]


class SweepRow(TypedDict):
    """What `compare` reads of a row of `sweep.json`."""

    settings: dict[str, Any]
    task: NotRequired[str | None]
    runs: list[str]
    errors: dict[str, str]
