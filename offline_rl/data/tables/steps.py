"""From a table with one row a step, under any names, to a block of steps under ours."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import DataError, MalformedError
from offline_rl.core.images import BadRowError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.blocks import HAS_NEXT, Block, ReadWarning, origin
from offline_rl.data.containers import packed
from offline_rl.data.options import ReadOptions
from offline_rl.data.tables import roles, values
from offline_rl.data.tables.fragments import fragments

FLAGS = ("terminated", "truncated", "done")
_CONVERTERS: dict[str, Callable[[Column], Array]] = {
    "reward": values.to_scalars,
    "terminated": values.to_flags,
    "truncated": values.to_flags,
    "done": values.to_flags,
    "discount": values.to_finite,
    "t": values.to_finite,
    "episode_id": values.to_ids,
    "agent": values.to_ids,
    "policy": values.to_ids,
    "action_prob": values.to_scalars,
    "action_logp": values.to_scalars,
}


def to_steps(
    table: Mapping[str, Any], label: str, rows: Array, options: ReadOptions
) -> Iterator[Block]:
    """`rows` gives each row's number in the file, and `label` says what is being counted."""
    sources = roles.resolve(list(table), options.columns, label.rpartition(", ")[0])
    spans: list[tuple[int, int] | ReadWarning] = [(0, len(rows))]
    while spans:
        span = spans.pop()
        if isinstance(span, ReadWarning):
            yield span
        elif span[0] < span[1]:
            start, stop = span
            part = table if stop - start == len(rows) else _sliced(table, start, stop)
            try:
                yield from _convert(part, sources, label, rows[start:stop], options)
            except BadRowError as error:
                bad = start + error.row
                note = skip_or_raise(BadRecordError(f"{label} {rows[bad]}, {error}"), options)
                spans += [(bad + 1, stop), note, (start, bad)]


def _sliced(table: Any, start: int, stop: int) -> Any:
    if isinstance(table, Mapping):
        return {key: _sliced(value, start, stop) for key, value in table.items()}
    if isinstance(table, tuple):
        return tuple(_sliced(value, start, stop) for value in table)
    return table[start:stop]


def _convert(
    table: Mapping[str, Any], sources: roles.Sources, label: str, rows: Array, options: ReadOptions
) -> Iterator[Block]:
    steps: Columns = {}
    notes, has_next = [], np.ones(len(rows), bool)
    for ours, theirs in sources.items():
        role = column_names.root(ours)
        if role not in roles.USUAL_NAMES and not options.wants(ours):
            continue
        raw = table[theirs] if isinstance(theirs, str) else None
        if raw is not None and role not in ("obs", "action"):
            present = _present(raw)
            if present is not None and not present.any():
                continue
            if present is not None and role == "next_obs":
                # Logs often leave out the observation after an episode's last step.
                has_next &= present
                raw = _filled(raw, present)
            elif present is not None and role in FLAGS:
                raw = _sparse_flags(ours, str(theirs), raw, present)
        try:
            steps |= _read_column(ours, theirs, table, raw, len(rows))
        except BadRowError:
            if role in roles.USUAL_NAMES:
                raise
            if role not in ("info", "infos"):
                notes.append(
                    ReadWarning(
                        f"The extra column '{ours}' is left out: it has gaps or unlike values."
                    )
                )
    for role in ("obs", "action"):
        if not column_names.under(role, steps):
            raise BadRowError(0, f"column '{role}': expected values, but it is empty")
    steps |= origin(label, rows)
    _settle_flags(steps, table, len(rows))
    _settle_next_obs(steps, has_next)
    yield from notes
    if options.policy is not None:
        if "policy" not in steps:
            raise DataError(
                f"{label} {rows[0]}: no column says which policy acted. Leave out --policy "
                "(policy=), or name the column with --column policy=SOURCE."
            )
        steps = cols.take_all(steps, np.flatnonzero(steps["policy"].astype(str) == options.policy))
    if is_transition_table(sources) and images.frames_per_row(pa.array(steps["obs"][:0])):
        yield fragments(steps)
    elif len(steps[column_names.ROW]):
        yield steps


def is_transition_table(sources: roles.Sources) -> bool:
    """RL Unplugged's transition shards keep their meaning when they are copied into a table."""
    return sources.get("obs") == "o_t" and "t" not in sources and "d_t" in sources.values()


def _read_column(
    ours: str, theirs: str | list[str], table: Mapping[str, Any], raw: Any, count: int
) -> Columns:
    at = theirs
    try:
        if isinstance(theirs, str):
            found = values.to_columns(ours, raw)
        else:
            parts: list[Array] = []
            for at in theirs:
                parts += map(values.to_numbers, values.to_columns(ours, table[at]).values())
            found = {ours: np.column_stack(parts)}
        for name, column in found.items():
            if len(column) != count:
                raise MalformedError(
                    f"expected {count} rows of '{theirs}', but found {len(column)}"
                )
            if column_names.root(ours) in _CONVERTERS:
                if name != ours:
                    hint = "from pandas, write JSON with orient='records'"
                    raise BadRowError(
                        0, f"expected one value, but found the part '{name}' ({hint})"
                    )
                found[name] = _CONVERTERS[ours](column)
            elif column_names.root(ours) == "action" or name in ("obs", "next_obs"):
                is_text = isinstance(column, pa.LargeStringArray)
                found[name] = values.to_numbers(column) if is_text else column
    except BadRowError as error:
        raise BadRowError(error.row, f"column '{at}': {error.problem}") from error
    return found


def _present(raw: Any) -> Array | None:
    """Which rows have a value, or None if all do."""
    if isinstance(raw, pa.Array | pa.ChunkedArray):
        return np.asarray(pc.is_valid(raw)) if raw.null_count else None
    if isinstance(raw, list) and any(value is None for value in raw):
        return np.array([value is not None for value in raw])
    return None


def _filled(raw: Any, present: Array) -> Any:
    rows = np.where(present, np.arange(len(present)), present.argmax())
    return [raw[row] for row in rows] if isinstance(raw, list) else raw.take(rows)


def _sparse_flags(ours: str, theirs: str, raw: Any, present: Array) -> Any:
    """Flags that are logged only when set. Beside false ones, a missing one stays a fault."""
    flags = _read_column(ours, theirs, {}, _filled(raw, present), len(present))[ours]
    return flags & present if flags.all() or roles.plain(theirs) in roles.TIME_LIMIT_MARKS else raw


def _settle_flags(steps: Columns, table: Mapping[str, Any], count: int) -> None:
    """Leaves `terminated` and `truncated`, at most one of them set in a row."""
    never = np.zeros(count, bool)
    done = steps.pop("done", None)
    if done is None and "terminated" not in steps and "discount" in steps:
        done = steps.pop("discount") == 0
    done = never if done is None else done
    truncated = steps.get("truncated")
    if truncated is None:
        truncated = _gym_truncations(table.get("infos", table.get("info")), never)
    terminated = steps.get("terminated", done & ~truncated)
    steps |= {"terminated": terminated, "truncated": (truncated | done) & ~terminated}


def _gym_truncations(infos: Any, never: Array) -> Array:
    """The marks of a time limit, where the infos are one nested column."""
    key = "TimeLimit.truncated"
    if isinstance(infos, pa.Array | pa.ChunkedArray) and key in str(infos.type):
        infos = infos.to_pylist()
    if not isinstance(infos, list) or len(infos) != len(never):
        return never
    return np.array([isinstance(info, dict) and info.get(key) is True for info in infos])


def _settle_next_obs(steps: Columns, has_next: Array) -> None:
    observations = column_names.under("obs", steps)
    following = column_names.under("next_obs", steps)
    if following and {f"next_{name}" for name in observations} != set(following):
        raise BadRowError(0, f"expected next_obs to have the parts of {observations}: {following}")
    for name in observations:
        steps.setdefault(f"next_{name}", steps[name])
        now, after = steps[name], steps[f"next_{name}"]
        forms = [c.shape[1:] if isinstance(c, np.ndarray) else c.type for c in (now, after)]
        if str(forms[0]) != str(forms[1]):
            raise BadRowError(0, f"column 'next_{name}': expected {forms[0]}, found {forms[1]}")
    steps[HAS_NEXT] = has_next & bool(following)


def unpack_columns(batch: Mapping[str, Any]) -> dict[str, Any]:
    """Opens the columns that RLlib packed whole."""
    opened = {}
    for name, value in batch.items():
        try:
            opened[name] = packed.unpack(value) if packed.is_packed(value) else value
        except Exception as error:
            raise MalformedError(f"cannot unpack column '{name}' ({error})") from error
    return opened
