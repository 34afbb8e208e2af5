"""From a table with one row a step, under any names, to a block of steps under ours."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.errors import BadRowError, DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.blocks import HAS_NEXT, Block, ReadWarning, origin
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import NUMBER, Reading
from offline_rl.data.tables import acting, hints, kinds, parts, roles, times
from offline_rl.data.tables.converter import Converter, UnfitColumnError
from offline_rl.data.tables.fragments import fragments


def to_steps(
    table: Mapping[str, Any], label: str, rows: Array, options: ReadOptions, opens: bool = False
) -> Iterator[Block]:
    """Gives blocks of steps, and a warning for each bad row that is skipped.

    Args:
        label: The file and what is counted in it, such as `a.csv, line`.
        rows: Each row's number in that count.
        opens: The table is the start of a group or a list that holds an episode.
    """
    table = parts.with_named_parts(table, options)
    if options.acting and options.acting.gives_keys:
        table = _with_folder_keys(table, len(rows), options)
        yield origin(label, rows) | acting.keys(table, options, place_of(label))
        return
    if options.acting:
        table, options = acting.as_steps(table, len(rows), options, place_of(label))
    # A bad row splits its span in two. This is a stack, so the next to be read is the last.
    pending: list[range | ReadWarning] = [range(len(rows))]
    while pending:
        span = pending.pop()
        if isinstance(span, ReadWarning):
            yield span
        if not isinstance(span, range) or not span:
            continue
        own_rows = slice(span.start, span.stop)
        part = table if len(span) == len(rows) else sliced(table, own_rows)
        converter = _converter(part, label, len(span), options)
        try:
            yield from _blocks(converter, label, rows[own_rows], options, opens and not span.start)
        except UnfitColumnError as unfit:
            options = options.replace(roleless=options.roleless.union(unfit.args))
            yield Reading(roleless=frozenset(unfit.args))
            pending.append(span)
        except BadRowError as error:
            bad = span.start + error.row
            fault = BadRecordError(f"{label} {rows[bad]}, {error}", error.advice)
            if isinstance(error, times.AmbiguousDatesError | kinds.FileNamesError):
                raise DataError(str(fault)) from error
            warning = skip_or_raise(fault, options)
            pending += [range(bad + 1, span.stop), warning, range(span.start, bad)]
            # Columns that were numbers stay so: a short span of them might pass for labels.
            numbers = {name: NUMBER for name, kind in converter.kinds.items() if kind == NUMBER}
            options = options.replace(kinds={**numbers, **options.kinds})


def sliced(table: Any, rows: slice) -> Any:
    if isinstance(table, Mapping):
        return {key: sliced(value, rows) for key, value in table.items()}
    if isinstance(table, tuple):
        return tuple(sliced(value, rows) for value in table)
    return table[rows]


def place_of(label: str) -> str:
    """`a.csv`, for the label `a.csv, line`."""
    return label.rpartition(", ")[0]


def is_transition_table(sources: roles.Sources) -> bool:
    """Whether these are the columns of RL Unplugged's transition shards, copied into a table."""
    return sources.get("obs") == "o_t" and "t" not in sources and "d_t" in sources.values()


def _converter(table: Mapping[str, Any], label: str, count: int, options: ReadOptions) -> Converter:
    sources = roles.resolve(table, options, place_of(label))
    return Converter(_with_folder_keys(table, count, options), sources, count, options)


def _with_folder_keys(table: Mapping[str, Any], count: int, options: ReadOptions) -> dict[str, Any]:
    """The table, with a constant column for each `key=value` folder that its file is in."""
    keys = {
        # Files that are read as one table have a value for each row already.
        key: value if isinstance(value, pa.Array) else pa.repeat(value, count)
        for key, value in options.folder_keys.items()
    }
    return {**keys, **table}


def _blocks(
    converter: Converter, label: str, rows: Array, options: ReadOptions, opens: bool
) -> Iterator[Block]:
    steps = converter.steps() | origin(label, rows)
    # An episode may continue from the previous group if it has an id, and a step index or next
    # observations by which stitching can check that.
    may_go_on = "episode_id" in steps and ("t" in steps or steps[HAS_NEXT].any())
    opens = opens and not may_go_on and options.episode_ids != "global"
    if opens:
        steps["episode_start"] = np.append(True, steps["episode_start"][1:])
    if options.is_indexing:
        ends = ("where its group or list ends",) if opens else ()
        yield dataclasses.replace(converter.reading(), ends=ends)
    if options.policy is not None:
        steps = _of_policy(steps, options.policy, f"{label} {rows[0]}")
    if is_transition_table(converter.sources) and _holds_stacks(steps):
        yield fragments({name: steps[name] for name in steps if not hints.is_hint(name)})
    elif len(steps[column_names.ROW]):
        yield steps


def _of_policy(steps: Columns, policy: str, place: str) -> Columns:
    if "policy" not in steps:
        raise DataError(
            f"{place}: no column says which policy acted. Leave out --policy (policy=), or name "
            "the column with --column policy=SOURCE."
        )
    return cols.take_all(steps, np.flatnonzero(steps["policy"].astype(str) == policy))


def _holds_stacks(steps: Columns) -> bool:
    obs = steps.get("obs")
    return isinstance(obs, pa.Array) and bool(images.frames_per_row(obs))
