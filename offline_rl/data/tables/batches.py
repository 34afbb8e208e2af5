"""Records that hold several steps as lists: RLlib's batches, and episodes in one record."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.errors import MalformedError
from offline_rl.data.bad_records import parsing
from offline_rl.data.blocks import Block
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import Reading
from offline_rl.data.tables import packed, parts, roles, steps

RLLIB_TYPES = ("SampleBatch", "MultiAgentBatch")
Record = Mapping[str, Any]


def read_batch(
    record: Record, label: str, number: int, options: ReadOptions, opens: bool = False
) -> Iterator[Block]:
    """Reads a record of several steps. If one step is bad, the whole record is a bad record."""
    place = f"{label} {number}"
    strict = options.replace(skip_bad=False)
    with parsing(place, "a batch of steps"):
        is_multi_agent = record.get("type") == "MultiAgentBatch"
        by_policy = record["policy_batches"] if is_multi_agent else {None: record}
        for policy, batch in by_policy.items():
            if batch is None or (policy is not None and options.policy not in (None, policy)):
                continue
            batch = parts.with_named_parts(_unpacked(batch), options)
            sources = roles.resolve(batch, options, place)
            actions = roles.used(sources, column_names.under("action", sources))
            count = row_count(batch[actions[0]])
            table = _with_a_row_a_step(batch, sources, count)
            if policy is not None:
                table["module_id"] = [policy] * count
            if unfit := batch.keys() - table.keys():
                yield Reading(left_out=dict.fromkeys(sorted(unfit), "not one value a step"))
            yield from list(steps.to_steps(table, label, np.full(count, number), strict, opens))


def row_count(column: Any) -> int:
    return len(next(iter(column_names.flatten("", column).values()), []))


def _unpacked(batch: Record) -> dict[str, Any]:
    """Opens the columns that RLlib packed whole."""
    opened = {}
    for name, value in batch.items():
        if name == "type" or value is None:
            continue
        try:
            opened[name] = packed.unpack(value) if packed.is_packed(value) else value
        except Exception as error:
            raise MalformedError(f"cannot unpack column '{name}' ({error})") from error
    return opened


def _with_a_row_a_step(batch: Record, sources: roles.Sources, count: int) -> dict[str, Any]:
    """The batch as columns of `count` rows. Extra columns of another length are left out."""
    role_of = roles.roles_by_source(sources)
    table: dict[str, Any] = {}
    for name, column in batch.items():
        role = role_of.get(name)
        if not isinstance(column, list | tuple | Mapping | np.ndarray):
            table[name] = _for_every_step(name, column, role, count)
        elif row_count(column) == count:
            table[name] = column
        elif (
            role == "obs" and row_count(column) == count + 1 and "next_obs" not in role_of.values()
        ):
            table[name] = steps.sliced(column, slice(None, -1))
            table[f"next.{name}"] = steps.sliced(column, slice(1, None))
        elif role is not None:
            raise MalformedError(
                f"expected {count} rows of '{name}', one for each action, "
                f"but found {row_count(column)}"
            )
    return table


def _for_every_step(name: str, value: Any, role: str | None, count: int) -> list[Any]:
    """Spreads a value of the whole record over its steps. An end flag belongs to the last."""
    if role == "reward" and count > 1:
        raise MalformedError(
            f"expected {count} values of '{name}', one for each action, but found a single one; "
            "if another column has them, name it with --column reward=SOURCE"
        )
    if role in roles.FLAGS:
        return [value if row == count - 1 else False for row in range(count)]
    return [value] * count
