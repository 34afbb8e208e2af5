"""`Converter`: turns a table's columns into a block of steps, each as its role requires."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError, MalformedError, UserError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import CLOCK, HAS_NEXT, IS_FINAL
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import INDEX, NUMBER, Reading, is_time
from offline_rl.data.tables import clocks, final_rows, flags, kinds, roles, scalars, times, values
from offline_rl.data.tables.features import FeatureReader, in_column, with_printed_parsed

_SCALARS: dict[str, Callable[[Column], Array]] = {
    "reward": scalars.to_scalars,
    "terminated": scalars.to_flags,
    "truncated": scalars.to_flags,
    "done": scalars.to_flags,
    "episode_start": scalars.to_flags,
    "discount": scalars.to_finite,
    "t": scalars.to_finite,
    "episode_id": scalars.to_ids,
    "agent": scalars.to_ids,
    "policy": scalars.to_ids,
    "action_prob": scalars.to_scalars,
    "action_logp": scalars.to_scalars,
}


class UnfitColumnError(Exception):
    """A column's values do not fit the role that its name suggests."""

    def __init__(self, source: str, warning: str | None = None) -> None:
        super().__init__(source, warning)
        self.source = source
        self.warning = warning


class Converter:
    """Converts one table. A bad value raises `BadRowError`, with its row and column."""

    def __init__(
        self, table: Mapping[str, Any], sources: roles.Sources, count: int, options: ReadOptions
    ) -> None:
        self._table = table
        self.sources = sources
        self._count = count
        self._options = options
        self._is_final = final_rows.find(table, sources, count)
        self._left_out: dict[str, str] = {}
        self._clock: tuple[str, ...] = ()
        self._features = FeatureReader(options)
        self.warnings: list[str] = []

    @property
    def kinds(self) -> dict[str, str]:
        """The kind of each source column that has been read so far."""
        return self._features.kinds

    def steps(self) -> Columns:
        steps: Columns = {}
        for ours, source in self.sources.items():
            role = column_names.root(ours)
            if role == "next_obs" or (self._is_final.all() and not final_rows.have(ours)):
                continue
            if role in ("obs", "action"):
                steps |= self._features.read(ours, source, self._columns_of(ours))
            elif roles.has_role(ours):
                steps |= self._read_scalar(ours, source)
            elif self._options.wants(ours) or roles.plain(ours) in roles.ENVIRONMENT:
                steps |= self._read_extra(ours, source)
        required = ("obs",) if self._is_final.all() else ("obs", "action")
        for role in required:
            if not column_names.under(role, steps):
                raise BadRowError(0, f"column '{role}': expected values, but it is empty")
        self._add_next_obs(steps)
        self._check_lengths(steps)
        flags.settle(steps, self._table, self._count)
        steps.setdefault("episode_start", np.zeros(self._count, bool))
        steps[IS_FINAL] = self._is_final
        if self._options.is_indexing and "t" not in steps:
            self._add_clock(steps)
        return steps

    def reading(self) -> Reading:
        found = dict(self._features.sources)
        for ours, source in self.sources.items():
            if ours in _SCALARS:
                found[ours] = tuple(roles.names_of(source))
        if not flags.ends_by_discount(found):
            found.pop("discount", None)
        nested = [ours for ours in self.sources if column_names.root(ours) in roles.NESTED]
        with_role = set(roles.used(self.sources, nested))
        with_role.update(*found.values())
        extras = [name for name in self._table if name not in with_role]
        return Reading(found, self.kinds, tuple(extras), self._left_out, clock=self._clock)

    def _columns_of(self, ours: str) -> dict[str, Any]:
        """The source columns. Where final rows have no value, another row's stands in."""
        columns = {name: self._table[name] for name in roles.names_of(self.sources[ours])}
        if self._is_final.any() and not final_rows.have(ours):
            return dict(values.with_stand_ins(columns, ~self._is_final))
        return columns

    def _read_scalar(self, ours: str, source: str | list[str]) -> Columns:
        names = roles.names_of(source)
        if ours == "t" and len(names) == 2:
            # A date, and a time of day.
            date, time = (self._read_scalar(ours, name).get(ours) for name in names)
            if date is None or time is None:
                empty = names[0] if date is None else names[1]
                raise in_column(empty, BadRowError(0, "the column is empty"))
            if all(is_time(self.kinds[name]) for name in names):
                return {ours: date + time}
        if len(names) > 1 or ours not in _SCALARS:
            raise UserError(f"'{column_names.root(ours)}' takes one column, but got {names}.")
        name = names[0]
        raw = self._columns_of(ours)[name]
        present = values.present_rows(raw)
        if present is not None and not present.any():
            return {}
        is_loose = roles.plain(name) in (*roles.LOOSE_NAMES, "discount", "discounts")
        is_loose = is_loose and not roles.is_chosen(name, self._options)
        try:
            if present is not None and ours in (*roles.FLAGS, "episode_start"):
                column = self._sparse_flags(ours, name, raw, present)
            else:
                column = self._scalar(ours, name, raw)
        except BadRowError as error:
            if not is_loose:
                raise in_column(name, error) from error
            if ours in ("agent", "discount"):
                # These often mean something else, so it is no sign of damage.
                raise UnfitColumnError(name) from None
            warning = f"The column '{name}' is not read as '{ours}': {error}."
            raise UnfitColumnError(name, warning) from None
        if is_loose and not self._fits(ours, raw, column):
            raise UnfitColumnError(name)
        return {ours: column}

    def _fits(self, role: str, raw: Any, column: Array) -> bool:
        if role == "discount":
            return not flags.ends_by_discount(self.sources) or flags.is_discount_factor(column)
        if role == "agent" and column.dtype.kind == "U":
            # Ids that are text, and not numbers with decimals.
            return not isinstance(values.to_columns(role, raw)[role], np.ndarray)
        return True

    def _scalar(self, role: str, source: str, raw: Any) -> Array:
        if role in roles.IDS and pa.types.is_decimal(getattr(raw, "type", pa.null())):
            raw = scalars.exact_decimals(raw)
        columns = values.to_columns(role, raw, keep_times=role == "t")
        if role not in roles.IDS:
            columns = with_printed_parsed(columns)
        if list(columns) != [role]:
            found = f"the part '{next(iter(columns))}'" if columns else "none"
            hint = "from pandas, write JSON with orient='records'"
            raise BadRowError(0, f"expected one value, but found {found} ({hint})")
        column = self._step_index(source, columns[role]) if role == "t" else columns[role]
        return _SCALARS[role](column)

    def _step_index(self, source: str, column: Column) -> Column:
        kind = kinds.kind_of(column, self._features.settled_kind(source, "t"))
        if kind is None or not (is_time(kind) or kind == INDEX):
            kind = NUMBER
        self.kinds[source] = kind
        try:
            return kinds.convert(column, kind, keep_missing=False)
        except (values.MissingValueError, times.AmbiguousDatesError):
            raise
        except BadRowError as error:
            advice = f"Repair it. If it is a time: {times.format_advice(source)}"
            raise BadRowError(error.row, error.problem, advice) from error

    def _sparse_flags(self, role: str, source: str, raw: Any, present: Array) -> Array:
        """Flags that are logged only when set. Beside false ones, a missing one is a fault."""
        is_set = self._scalar(role, source, values.with_stand_ins(raw, present))
        expected = present | self._is_final
        if not (is_set.all() or expected.all() or roles.plain(source) in roles.TIME_LIMIT_MARKS):
            raise values.MissingValueError(int(expected.argmin()))
        return np.asarray(is_set & present)

    def _read_extra(self, ours: str, source: str | list[str]) -> Columns:
        raws = self._columns_of(ours)
        try:
            if not isinstance(source, str):
                parts = [values.to_columns(ours, raw).values() for raw in raws.values()]
                numbers = [scalars.to_numbers(column) for part in parts for column in part]
                return {ours: np.column_stack(numbers)}
            present = values.present_rows(raws[source])
            if present is None or present.any():
                return values.to_columns(ours, raws[source])
        except BadRowError:
            self._left_out |= dict.fromkeys(raws, "it has gaps or unlike values")
            # A user who picks the observation's columns does not miss the others.
            was_passed_over = "obs" in self._options.columns and ours not in self._options.columns
            if column_names.root(ours) not in ("info", "infos") and not was_passed_over:
                self.warnings.append(
                    f"The extra column '{ours}' is left out: it has gaps or unlike values."
                )
        return {}

    def _add_next_obs(self, steps: Columns) -> None:
        names = column_names.under("next_obs", self.sources)
        has_next = self._rows_with_next_obs(roles.used(self.sources, names))
        if has_next.any():
            for ours in names:
                raws = {name: self._table[name] for name in roles.names_of(self.sources[ours])}
                if not has_next.all():
                    raws = values.with_stand_ins(raws, has_next)
                steps |= self._features.read(ours, self.sources[ours], raws)
        observations = column_names.under("obs", steps)
        following = column_names.under("next_obs", steps)
        if following and {f"next_{name}" for name in observations} != set(following):
            problem = f"expected next_obs to have the parts of {observations}: {following}"
            raise BadRowError(0, problem)
        for name in observations:
            expected = _shape_or_type(steps[name])
            found = _shape_or_type(steps.setdefault(f"next_{name}", steps[name]))
            if found != expected:
                raise BadRowError(0, f"column 'next_{name}': expected {expected}, found {found}")
        steps[HAS_NEXT] = has_next & bool(following)

    def _rows_with_next_obs(self, sources: list[str]) -> Array:
        """Which rows have a `next_obs`. Logs often leave it out at an episode's last step."""
        if not sources:
            return np.zeros(self._count, bool)
        masks = [values.present_rows(self._table[name]) for name in sources]
        present = [np.ones(self._count, bool) if mask is None else mask for mask in masks]
        combine = np.logical_or if self._options.fill else np.logical_and
        return np.asarray(combine.reduce(present) & ~self._is_final)

    def _check_lengths(self, steps: Columns) -> None:
        for name, column in steps.items():
            if len(column) != self._count:
                source = self.sources.get(name, name)
                raise MalformedError(
                    f"expected {self._count} rows of '{source}', but found {len(column)}"
                )

    def _add_clock(self, steps: Columns) -> None:
        unused = {
            name: raw
            for name, raw in self._table.items()
            if self.sources.get(name) == name and not roles.has_role(name)
        }
        clock = clocks.find(unused, self._features.settled_kind, self.warnings)
        if clock is not None:
            steps[CLOCK] = clock.seconds
            self._clock = tuple(clock.kinds)
            self.kinds.update(clock.kinds)


def _shape_or_type(column: Column) -> str:
    return str(column.shape[1:] if isinstance(column, np.ndarray) else column.type)
