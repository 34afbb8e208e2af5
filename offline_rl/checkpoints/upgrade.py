"""Turns what a run of format version 1 saved into version 2. No other code knows of version 1.

The first release wrote version 1, and the second added keys to it, so each of those may be missing.
"""

from typing import Any, NotRequired

from typing_extensions import TypedDict

from offline_rl.algorithms.cql import CQL
from offline_rl.algorithms.marwil import MARWIL
from offline_rl.checkpoints import shapes
from offline_rl.connectors.builtin.observations import FrameStack, Resize
from offline_rl.core import documents, serialization
from offline_rl.core.serialization import Described

# The fields that these classes gained, with the values that give the behaviour from before.
_ADDED_FIELDS: dict[type, dict[str, Any]] = {
    MARWIL: {"episode_weight": 0.0, "lapses": False},
    CQL: {"learns_values": False},
    FrameStack: {"pad": "zeros"},
    Resize: {"antialias": False},
}
_USUAL_STEPS = 5000
# A sketch kept at most 4,096 hashes of eight bytes, in base64.
_FULL_SKETCH_CHARACTERS = 4096 * 8 * 4 // 3


class _Features(TypedDict, total=False):
    labels: dict[str, dict[str, Any]]


class _Policy(TypedDict):
    connectors: list[Described | None]
    squashed: bool
    features: NotRequired[_Features]


class _Data(TypedDict):
    read: dict[str, Any] | None


class _Sketch(TypedDict):
    hashes: str


class _Version1(TypedDict):
    """The parts that are read here. The result is checked in full afterwards."""

    policy: _Policy
    algorithm: Described
    connectors: list[Described]
    settings: dict[str, Any]
    data: _Data
    trained_on: NotRequired[_Sketch]
    cursors: NotRequired[list[shapes.Cursor]]


def upgraded(saved: Any) -> Any:
    """A `checkpoint.json` or `config.json` in today's version. The latter had no `version`."""
    if not isinstance(saved, dict) or saved.get("version", 1) != 1:
        return saved
    run = dict(documents.checked(_Version1, saved))
    run["version"] = shapes.VERSION
    run["policy"] = _policy(run["policy"])
    run["algorithm"] = _with_added_fields(run["algorithm"])
    run["connectors"] = list(map(_with_added_fields, run["connectors"]))
    run["settings"] = {"fast": True} | run["settings"]
    if not run["settings"].get("steps") and not run["settings"].get("max_seconds"):
        run["settings"]["steps"] = _USUAL_STEPS
    run["data"] = _data(run["data"])
    # Version 1 had two ways to sample, and version 2 has one.
    run.pop("sampling", None)
    if "trained_on" in run:
        is_whole = len(run["trained_on"]["hashes"]) < _FULL_SKETCH_CHARACTERS
        run["trained_on"] = run["trained_on"] | {"is_whole": is_whole}
    if "cursors" in run:
        # Each learner of a stream had its own cursor. Taking the furthest repeats no data.
        run["cursor"] = max(run.pop("cursors"), key=lambda each: each.get("pass", -1), default={})
    return run


def _policy(saved: dict[str, Any]) -> dict[str, Any]:
    policy = {"allowed_actions": None, "chunk": None, "play": 1} | saved
    policy["connectors"] = [each and _with_added_fields(each) for each in saved["connectors"]]
    network = {
        "kind": "policy",
        "squashed": policy.pop("squashed"),
        "head": policy.pop("head", None),
    }
    policy["networks"] = {"policy": network}
    policy["rule"] = {"name": "offline_rl.ActionRule", "fields": {}}
    policy["conditions"] = []
    policy["critics"] = {}
    features = {"reading": {}, "labels": {}, "fills": False} | saved.get("features", {})
    labels = {name: {"has_others": False} | each for name, each in features["labels"].items()}
    policy["features"] = features | {"labels": labels, "texts": []}
    return policy


def _data(saved: dict[str, Any]) -> dict[str, Any]:
    read = saved["read"] or {}
    options = {name: read[name] for name in shapes.ReadOptions.__annotations__ if name in read}
    return {"options": options, "reading": {}} | saved


def _with_added_fields(described: dict[str, Any]) -> dict[str, Any]:
    """A connector or an algorithm with all its fields. It may be a user's subclass of ours."""
    for cls, added in _ADDED_FIELDS.items():
        if described.get("name") in set(map(serialization.name_of, serialization.family(cls))):
            return described | {"fields": added | (described.get("fields") or {})}
    return described
