"""Reads the columns of observations and actions, each as its kind."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from offline_rl.core import column_names
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import CATEGORY
from offline_rl.data.tables import kinds, printed, roles, times, values

_FILL_ADVICE = (
    "Fill in missing values with --fill mean (fill='mean'), which also tells the model that they "
    "were missing. Or leave such records out with --skip-bad (skip_bad=True)."
)


class FeatureReader:
    """Reads one block's columns, and remembers what it found them to be."""

    def __init__(self, options: ReadOptions) -> None:
        self._fills = options.fill is not None
        self._settled = {roles.plain(name): kind for name, kind in options.kinds.items()}
        # The kind of each source column.
        self.kinds: dict[str, str] = {}
        # The source columns behind each column of ours.
        self.sources: dict[str, tuple[str, ...]] = {}
        # The next observation's columns have other names, but the same kinds in the same order.
        self._kinds_by_position: dict[tuple[str, int], str | None] = {}

    def settled_kind(self, *names: str) -> str | None:
        """The kind that the user or an earlier pass fixed for any of these names, or None."""
        found = (self._settled.get(roles.plain(name)) for name in names)
        return next(filter(None, found), None)

    def read(self, ours: str, source: str | list[str], table: Mapping[str, Any]) -> Columns:
        """Several source columns make a vector if they all hold numbers, and otherwise a Dict."""
        if isinstance(source, str):
            columns = {}
            for path, name, column in self._leaves(ours, 0, source, table[source]):
                columns[path] = column
                self.sources[path] = (name,)
            return columns
        leaves = [
            leaf
            for position, name in enumerate(source)
            for leaf in self._leaves(ours, position, name, table[name])
        ]
        if leaves and all(_is_flat_numbers(column) for _, _, column in leaves):
            self.sources[ours] = tuple(name for _, name, _ in leaves)
            return {ours: np.column_stack([column for _, _, column in leaves])}
        return self._as_dict(ours, leaves)

    def _as_dict(self, ours: str, leaves: list[tuple[str, str, Column]]) -> Columns:
        names = [name for _, name, _ in leaves]
        if column_names.root(ours) == "next_obs":
            obs_names = column_names.under(ours.removeprefix("next_"), self.sources)
            paths = [f"next_{name}" for name in obs_names]
            if len(paths) != len(names):
                raise BadRowError(0, f"expected {names} to have the parts of {obs_names}")
        else:
            paths = [f"{ours}/{name.replace('#', '_')}" for name in names]
        self.sources |= {path: (name,) for path, name in zip(paths, names, strict=True)}
        columns = [column for _, _, column in leaves]
        if column_names.root(ours) != "action":
            # An integer column on its own would be taken for a Discrete observation. As floats,
            # these columns are treated as they would be within a vector.
            columns = list(map(_as_floats, columns))
        return dict(zip(paths, columns, strict=True))

    def _leaves(
        self, ours: str, position: int, source: str, raw: Any
    ) -> Iterator[tuple[str, str, Column]]:
        """Our name, the source's name and the values, for each leaf of one source column."""
        role = column_names.root(ours)
        keep_missing = self._fills and role != "action"
        name = source
        try:
            for path, column in self._flatten(ours, source, raw, keep_missing).items():
                name = source + path.removeprefix(ours)
                kind = self._kind(path, position, name, column)
                converted = kinds.read_as(column, kind, name, keep_missing)
                # With `fill`, numbers become floats, so that a policy can be given NaN for them.
                yield path, name, _as_floats(converted) if keep_missing else converted
        except BadRowError as error:
            can_fill = isinstance(error, values.MissingValueError) and role != "action"
            advice = _FILL_ADVICE if can_fill and not self._fills else error.advice
            raise in_column(name, error, advice) from error

    def _flatten(self, ours: str, source: str, raw: Any, keep_missing: bool) -> Columns:
        is_category = self.settled_kind(source, ours.removeprefix("next_")) == CATEGORY
        if is_category and isinstance(raw, list):
            raw = [str(value) if isinstance(value, int | float) else value for value in raw]
        columns = values.to_columns(ours, raw, keep_missing=keep_missing, keep_times=True)
        return columns if is_category else with_printed_parsed(columns, keep_missing)

    def _kind(self, path: str, position: int, name: str, column: Column) -> str | None:
        role = column_names.root(path)
        if role == "next_obs":
            return self._kinds_by_position.get((path.removeprefix("next_"), position))
        kind = kinds.kind_of(column, self.settled_kind(name, path), is_action=role == "action")
        if kind is not None:
            self.kinds[name] = kind
        self._kinds_by_position[path, position] = kind
        return kind


def with_printed_parsed(columns: Columns, keep_missing: bool = False) -> Columns:
    parsed: Columns = {}
    for name, column in columns.items():
        if values.is_text(column) and printed.is_printed(column):
            rows = printed.parse_column(column)
            parsed |= values.to_columns(name, rows, keep_missing=keep_missing)
        else:
            parsed[name] = column
    return parsed


def in_column(source: str, error: BadRowError, advice: str | None = None) -> BadRowError:
    """The error, with the name of its column."""
    problem = f"column '{source}': {error.problem}"
    if isinstance(error, times.AmbiguousDatesError):
        return times.AmbiguousDatesError(error.row, problem, times.format_advice(source))
    if isinstance(error, kinds.FileNamesError):
        return kinds.FileNamesError(0, problem, str(error.advice).replace("SOURCE", source))
    return BadRowError(error.row, problem, advice or error.advice)


def _is_flat_numbers(column: Column) -> bool:
    return isinstance(column, np.ndarray) and column.ndim <= 2


def _as_floats(column: Column) -> Column:
    is_whole = _is_flat_numbers(column) and column.dtype.kind != "f"
    return column.astype(np.float64) if is_whole else column
