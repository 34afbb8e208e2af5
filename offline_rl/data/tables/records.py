"""Records, from JSON or from a table's rows: single steps, batches, or containers of either."""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.errors import MalformedError, UserError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.tables import batches, nesting, roles, steps, values
from offline_rl.data.tables.batches import Record

# A record's number in the file, and the record.
Numbered = tuple[int, Any]
# A step has one number in each of these, so a list there means several steps.
_ONE_A_STEP = ("reward", "t", *roles.FLAGS)
_DEMONSTRATIONS = "a record is several steps, by its shapes; if it is one, add a column 't'"


class NoStepsError(MalformedError):
    """A record is well formed, but has no steps anywhere in it."""


class Content(enum.Enum):
    """What a record holds."""

    STEP = enum.auto()
    BATCH = enum.auto()
    # A batch with no reward, step index or flag, which is recognised by its shapes alone.
    DEMONSTRATION = enum.auto()
    # Steps or batches, somewhere inside it.
    CONTAINER = enum.auto()


class Classifier:
    """Tells the `Content` of records."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._chosen = {
            roles.plain(str(source).removeprefix("-")): role
            for role, source in options.columns.items()
        }
        # Most records have the keys of the one before.
        self._keys: Any = None
        self._key_of: dict[str, str] = {}
        self._is_flat = False

    def __call__(self, record: Any) -> Content:
        if not isinstance(record, Mapping):
            return Content.CONTAINER
        record = _unwrapped(record)
        if record.get("type") in batches.RLLIB_TYPES:
            return Content.BATCH
        if record.keys() != self._keys:
            self._learn_keys(record)
        if not self._is_flat and self._has_steps_inside(record):
            return Content.CONTAINER
        found = {role: record[key] for role, key in self._key_of.items()}
        lengths = [len(found[role]) for role in _ONE_A_STEP if isinstance(found.get(role), list)]
        if not lengths and ("reward" in found or "t" in found):
            return Content.STEP
        obs_rows = _nested_rows(found.get("obs"))
        if lengths:
            # `reward: [1.0]` is a one-step batch only if the observation is wrapped like it.
            is_batch = max(lengths) > 1 or 0 < obs_rows <= 2
            return Content.BATCH if is_batch else Content.STEP
        actions = found.get("action")
        if isinstance(actions, list) and actions and obs_rows - len(actions) in (0, 1):
            return Content.DEMONSTRATION
        return Content.STEP

    def has_scalar_marker(self, step: Record) -> bool:
        """Whether the step has a single reward or index, so that no record like it is a batch."""
        # Classifying it fills `_key_of`.
        self(step)
        markers = [step[key] for role, key in self._key_of.items() if role in ("reward", "t")]
        return any(isinstance(value, int | float | str) for value in markers)

    def _learn_keys(self, record: Record) -> None:
        self._keys = record.keys()
        self._is_flat = nesting.holds_steps(record, self._options)
        self._key_of = {}
        for key, value in record.items():
            role = self._chosen.get(roles.plain(key)) or roles.role_named(key)
            # An episode's total may stand beside its list of rewards.
            if role is not None and (role not in self._key_of or isinstance(value, list)):
                self._key_of[role] = key

    def _has_steps_inside(self, record: Record) -> bool:
        try:
            if any(nesting.groups(record, self._options)):
                return True
        except UserError:
            # Reading it as a container reports the error, with its place.
            return True
        return "obs" not in self._key_of and nesting.is_empty_episode(record)


def read_records(
    records: Iterable[Numbered], label: str, options: ReadOptions, opens: bool = False
) -> Iterator[Block]:
    """Reads numbered records as blocks of steps.

    `opens` says that they are a list inside a container, and so start an episode.
    """
    if options.to_steps is not None:
        numbers, rows = zip(*records, strict=True)
        table = pa.Table.from_struct_array(pa.array(rows))
        yield from read_through_hook(table, label, np.array(numbers), options)
        return
    classify = Classifier(options)
    is_first = True
    for content, group in itertools.groupby(records, lambda item: classify(item[1])):
        if content is Content.STEP:
            numbers, rows = zip(*group, strict=True)
            columns = values.dicts_as_columns(rows)
            yield from steps.to_steps(
                columns, label, np.array(numbers), options, opens and is_first
            )
        elif content is Content.CONTAINER:
            for number, record in group:
                yield from skipping(_read_container(record, f"{label} {number}", options), options)
        else:
            if content is Content.DEMONSTRATION:
                yield Reading(decisions=(_DEMONSTRATIONS,))
            for number, record in group:
                blocks = batches.read_batch(_unwrapped(record), label, number, options, opens)
                yield from skipping(blocks, options)
        is_first = False


def read_through_hook(
    table: pa.Table, label: str, rows: Array, options: ReadOptions
) -> Iterator[Block]:
    assert options.to_steps is not None
    try:
        result = options.to_steps(table)
        if not isinstance(result, Mapping):
            result = pa.table(result)
            result = dict(zip(result.column_names, result.columns, strict=True))
        count = batches.row_count(result)
    except Exception as error:
        raise UserError(
            f"{label} {rows[0]} onwards: to_steps failed with {error!r}. It gets a pyarrow.Table, "
            "and returns a dict of columns, or a table, with one row a step."
        ) from error
    if len(rows) != count:
        rows = np.full(count, rows[0])
    yield from steps.to_steps(result, label, rows, options)


def _read_container(record: Any, place: str, options: ReadOptions) -> Iterator[Block]:
    with parsing(place, "episodes or steps"):
        groups = list(nesting.groups(record, options))
        if not groups and not nesting.is_empty_episode(record):
            raise NoStepsError(
                f"expected a JSON object or a list of steps, but found {record!r:.40}"
            )
    for group in groups:
        label = f"{place}, {group.path}, item" if group.path else f"{place}, item"
        records = _with_inherited(group.records, group.inherited)
        yield from read_records(enumerate(records, 1), label, options, opens=True)


def _with_inherited(records: Sequence[Record], inherited: Record) -> list[Record]:
    """Adds the parents' values to each record, unless it has its own.

    An inherited end flag is set only in the last record.
    """
    own_roles = {roles.role_named(name) for name in records[0]} - {None}
    last = {
        name: value for name, value in inherited.items() if roles.role_named(name) not in own_roles
    }
    earlier = {
        name: False if roles.role_named(name) in roles.FLAGS else value
        for name, value in last.items()
    }
    merged: list[Record] = [{**earlier, **record} for record in records[:-1]]
    merged.append({**last, **records[-1]})
    return merged


def _unwrapped(record: Record) -> Record:
    """Old versions of RLlib's DatasetWriter put a batch under `value`."""
    inner = record.get("value")
    return inner if len(record) == 1 and isinstance(inner, Mapping) else record


def _nested_rows(obs: Any) -> int:
    """How many observations this would be, if it is a list of them."""
    is_nested = isinstance(obs, list) and obs and isinstance(obs[0], list | dict)
    return len(obs) if is_nested else 0
