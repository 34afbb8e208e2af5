"""Records, from JSON lines or table rows: single steps, or batches and episodes of them."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.errors import MalformedError, UserError
from offline_rl.data.bad_records import parsing, skipping
from offline_rl.data.blocks import Block, ReadWarning
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import roles, steps, values

# A record and its number in the file.
Numbered = tuple[int, Mapping[str, Any]]


# A step has one number in each of these, so a list there means several steps.
_PER_STEP = ("reward", "t", *steps.FLAGS)


def roles_by_name(options: ReadOptions) -> dict[str, str]:
    usual = {name: role for role, known in roles.USUAL_NAMES.items() for name in known}
    return usual | {roles.plain(str(source)): role for role, source in options.columns.items()}


def kind_of(record: Mapping[str, Any], role_of: Mapping[str, str]) -> str:
    """`step` or `batch`, or `demonstration` for a batch that only its shapes give away."""
    record = _unwrapped(record)
    if record.get("type") in ("SampleBatch", "MultiAgentBatch"):
        return "batch"
    pairs = [(role_of.get(roles.plain(name)), value) for name, value in record.items()]
    lengths = [len(value) for role, value in pairs if role in _PER_STEP and isinstance(value, list)]
    found = dict(reversed(pairs))
    if not lengths and ("reward" in found or "t" in found):
        return "step"
    obs, actions = found.get("obs"), found.get("action")
    nested = len(obs) if isinstance(obs, list) and obs and isinstance(obs[0], list | dict) else 0
    if lengths:
        # `reward: [1.0]` is a one-step batch only if the observation is wrapped like it.
        return "batch" if max(lengths) > 1 or 0 < nested <= 2 else "step"
    matches = isinstance(actions, list) and actions and nested - len(actions) in (0, 1)
    return "demonstration" if matches else "step"


def read_records(records: Iterable[Numbered], label: str, options: ReadOptions) -> Iterator[Block]:
    if options.to_steps is not None:
        numbers, rows = zip(*records, strict=True)
        table = pa.Table.from_struct_array(pa.array(rows))
        yield from read_through_hook(table, label, np.array(numbers), options)
        return
    role_of = roles_by_name(options)
    for kind, group in itertools.groupby(records, lambda item: kind_of(item[1], role_of)):
        if kind == "demonstration":
            yield ReadWarning(
                f"{label.rpartition(', ')[0]}: with no reward or step index to tell, each record "
                "is read as several steps. If it is one, add a column 't'."
            )
        if kind != "step":
            for number, record in group:
                yield from skipping(
                    _read_batches(_unwrapped(record), label, number, options), options
                )
        else:
            numbers, rows = zip(*group, strict=True)
            keys = dict.fromkeys(itertools.chain.from_iterable(rows))
            table = {key: [row.get(key) for row in rows] for key in keys}
            yield from steps.to_steps(table, label, np.array(numbers), options)


def read_through_hook(
    table: pa.Table, label: str, rows: Any, options: ReadOptions
) -> Iterator[Block]:
    assert options.to_steps is not None
    try:
        result = options.to_steps(table)
        if not isinstance(result, Mapping):
            result = pa.table(result)
            result = dict(zip(result.column_names, result.columns, strict=True))
        count = _count(result)
    except Exception as error:
        raise UserError(
            f"{label} {rows[0]} onwards: to_steps failed with {error!r}. It gets a pyarrow.Table, "
            "and returns a dict of columns, or a table, with one row a step."
        ) from error
    rows = rows if len(rows) == count else np.full(count, rows[0])
    yield from steps.to_steps(result, label, rows, options)


def _unwrapped(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Old versions of RLlib's DatasetWriter put a batch under `value`."""
    inner = record.get("value")
    return inner if len(record) == 1 and isinstance(inner, Mapping) else record


def _read_batches(
    record: Mapping[str, Any], label: str, number: int, options: ReadOptions
) -> Iterator[Block]:
    with parsing(f"{label} {number}", "a batch of steps"):
        multi_agent = record.get("type") == "MultiAgentBatch"
        batches = record["policy_batches"] if multi_agent else {None: record}
        for policy, batch in batches.items():
            if batch is None or (policy is not None and options.policy not in (None, policy)):
                continue
            table = _batch_table(batch, policy, label, number, options)
            count = _count(table)
            # One bad step makes the whole record bad, so that records are what is counted.
            strict = dataclasses.replace(options, skip_bad=False, columns={})
            yield from list(steps.to_steps(table, label, np.full(count, number), strict))


def _batch_table(
    batch: Mapping[str, Any], policy: str | None, label: str, number: int, options: ReadOptions
) -> dict[str, Any]:
    """The batch under our names, with a row for every step in every column."""
    batch = {k: v for k, v in steps.unpack_columns(batch).items() if k != "type" and v is not None}
    sources = roles.resolve(list(batch), options.columns, f"{label} {number}")
    table = {
        ours: batch[theirs]
        if isinstance(theirs, str)
        else np.column_stack([batch[n] for n in theirs])
        for ours, theirs in sources.items()
    }
    count = _count({name: table[name] for name in column_names.under("action", table)})
    for name, column in list(table.items()):
        role = column_names.root(name)
        if not isinstance(column, list | tuple | Mapping | np.ndarray):
            if role == "reward" and count > 1:
                raise MalformedError(
                    f"expected {count} values of '{sources[name]}', one for each action, but found "
                    "a single one; if another column has them, name it with --column reward=SOURCE"
                )
            # One value for the whole record: an end flag belongs to its last step.
            earlier = False if role in steps.FLAGS else column
            table[name] = [earlier] * (count - 1) + [column] if count else []
        elif role == "obs" and _count(column) == count + 1 and f"next_{name}" not in table:
            del table[name]
            for path, leaf in values.to_columns(name, column).items():
                table |= {path: leaf[:-1], f"next_{path}": leaf[1:]}
        elif _count(column) != count:
            if role in roles.USUAL_NAMES:
                raise MalformedError(
                    f"expected {count} rows of '{sources[name]}', one for each action, "
                    f"but found {_count(column)}"
                )
            del table[name]
    if policy is not None:
        table["module_id"] = [policy] * count
    renamed = {"agent": "agent_index", "policy": "module_id"}
    ordered = sorted(table, key=lambda name: column_names.root(name) != "action")
    return {renamed.get(name, name): table[name] for name in ordered}


def _count(columns: Any) -> int:
    return len(next(iter(column_names.flatten("", columns).values()), []))
