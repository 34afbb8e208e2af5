"""`Converter`: turns a table's columns into a block of steps, each as its role requires."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core import column_names
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError, MalformedError, UserError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT, IS_FINAL
from offline_rl.data.options import UNUSED, ReadOptions
from offline_rl.data.reading import INDEX, NAME, NUMBER, Reading, is_time
from offline_rl.data.tables import final_rows, flags, hints, kinds, roles, scalars, times, values
from offline_rl.data.tables.features import FeatureReader, in_column, with_printed_parsed

_SCALARS: dict[str, Callable[[Column], Array]] = {
    "reward": scalars.to_scalars,
    "terminated": scalars.to_flags,
    "truncated": scalars.to_flags,
    "done": scalars.to_flags,
    "episode_start": scalars.to_flags,
    "discount": scalars.to_finite,
    "t": scalars.to_finite,
    "order_by": scalars.to_finite,
    "episode_id": scalars.to_ids,
    "env_id": scalars.to_ids,
    "agent": scalars.to_ids,
    "policy": scalars.to_ids,
    "action_prob": scalars.to_scalars,
    "action_logp": scalars.to_scalars,
}
_LATE_REWARD_ADVICE = (
    "If it is an episode's first row, and each row has the reward that led to it, add --shift "
    "reward=late (shift=). Otherwise repair it, or leave it out with --skip-bad (skip_bad=True)."
)
# Several order columns, such as a year and a month, are joined as the digits of one float64. The
# later ones get up to 16 bits each, and 40 in all, which leaves room for a year.
_BITS_EACH, _BITS_IN_ALL, _EXACT_BITS = 16, 40, 53


class UnfitColumnError(Exception):
    """A column's values do not fit the role that its name suggests. The argument is its name."""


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
        self._lacks_reward = np.zeros(count, bool)
        self._left_out: dict[str, str] = {}
        self._features = FeatureReader(options)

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
                steps |= self._read_role(ours, roles.names_of(source))
            elif self._options.wants(ours):
                steps |= self._read_extra(ours, source)
        needs_action = not self._is_final.all() and column_names.under("action", self.sources)
        for role in ("obs", "action") if needs_action else ("obs",):
            if not column_names.under(role, steps):
                raise BadRowError(0, f"column '{role}': expected values, but it is empty")
        self._add_next_obs(steps)
        self._check_lengths(steps)
        flags.settle(steps, self._table, self._count)
        steps["episode_start"] = steps.get("episode_start", False) | self._lacks_reward
        steps[IS_FINAL] = self._is_final
        if self._options.shift.get("action") == "late":
            # No action led to an episode's first observation.
            steps["episode_start"] = steps["episode_start"] | self._is_final
            steps[IS_FINAL] = np.zeros(self._count, bool)
        if "order_by" in steps:
            steps["t"] = steps.pop("order_by")
        if self._options.is_indexing:
            steps |= self._hints()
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
        extras = [name for name in self._table if name not in {*with_role, roles.INDEX}]
        for role in found.keys() & _SCALARS.keys():
            if roles.is_opposite(role, self.sources, self._options):
                found[role] = (f"-{self.sources[role]}",)
        return Reading(found, self.kinds, tuple(extras), self._left_out)

    def _columns_of(self, ours: str) -> dict[str, Any]:
        """The source columns behind `ours`. Final rows with no value borrow another row's."""
        columns = {name: self._table[name] for name in roles.names_of(self.sources[ours])}
        if self._is_final.any() and not final_rows.have(ours):
            return dict(values.with_stand_ins(columns, ~self._is_final))
        return columns

    def _read_role(self, role: str, names: list[str]) -> Columns:
        """A role with one value a row. An id, an order or a reward may have several columns."""
        takes_several = role in (*roles.IDS, "t", "order_by", "reward")
        if role not in _SCALARS or (len(names) > 1 and not takes_several):
            raise UserError(f"'{column_names.root(role)}' takes one column, but got {names}.")
        parts = [self._read_scalar(role, name) for name in names]
        for name, part in zip(names, parts, strict=True):
            if part is None and len(names) > 1:
                raise in_column(name, BadRowError(0, "the column is empty"))
        column = parts[0]
        for name, part in zip(names[1:], parts[1:], strict=True):
            column = self._joined(role, column, part, name, len(names))
        if column is None:
            return {}
        if roles.is_opposite(role, self.sources, self._options):
            column = ~column if column.dtype == bool and role != "reward" else 0.0 - column
        return {role: column}

    def _joined(self, role: str, first: Any, second: Any, second_source: str, parts: int) -> Any:
        if role in roles.IDS:
            return np.char.add(np.char.add(first.astype(str), "/"), second.astype(str))
        if role == "reward":
            return np.add(first, second, dtype=np.result_type(first, second, np.float32))
        if is_time(self.kinds[second_source]):
            # A date and a time of day add up.
            return first + second
        base = 2 ** min(_BITS_EACH, _BITS_IN_ALL // (parts - 1))
        is_odd = (second < 0) | (second >= base)
        if is_odd.any():
            problem = f"expected a number from 0 to {base - 1}, as a later part of an order"
            raise in_column(second_source, BadRowError(int(is_odd.argmax()), problem))
        joined = first * float(base) + second
        if (np.abs(joined) >= 2.0**_EXACT_BITS).any():
            raise UserError(
                f"The columns before '{second_source}' are too large to be joined with it into one "
                "order. Sort the table by them, and number its rows in a column of its own."
            )
        return joined

    def _read_scalar(self, ours: str, name: str) -> Any:
        """The column's values, or None if it has none."""
        raw = self._columns_of(ours)[name]
        present = values.present_rows(raw)
        if present is not None and not present.any():
            return np.zeros(self._count) if ours == "reward" and self._is_final.all() else None
        is_loose = roles.plain(name) in (*roles.LOOSE_NAMES, "discount", "discounts")
        is_loose = is_loose and not roles.is_chosen(name, self._options)
        try:
            if ours == "reward":
                column = self._rewards(name, raw)
            elif present is not None and ours in (*roles.FLAGS, "episode_start"):
                column = self._sparse_flags(ours, name, raw, present)
            else:
                column = self._scalar(ours, name, raw)
        except BadRowError as error:
            if is_loose:
                raise UnfitColumnError(name) from None
            raise in_column(name, error) from error
        if is_loose and not self._fits(ours, raw, column):
            raise UnfitColumnError(name)
        return column

    def _rewards(self, source: str, raw: Any) -> Array:
        """The rewards, with 0 for those that may be missing.

        A row with no action may lack one, and so may an episode's first row if rewards are late.
        """
        is_late = self._options.shift.get("reward") == "late"
        may_lack = is_late or self._is_final.any()
        lacks = final_rows.is_missing(raw, self._count) if may_lack else self._is_final
        lacks = lacks & (self._is_final | is_late)
        if is_late:
            self._lacks_reward = lacks & ~self._is_final
        try:
            if not lacks.any():
                return self._scalar("reward", source, raw)
            if lacks.all():
                return np.zeros(self._count)
            return self._scalar("reward", source, values.with_stand_ins(raw, ~lacks)) * ~lacks
        except values.MissingValueError as error:
            raise BadRowError(error.row, error.problem, _LATE_REWARD_ADVICE) from error

    def _fits(self, role: str, raw: Any, column: Array) -> bool:
        if role == "discount":
            return not flags.ends_by_discount(self.sources) or flags.is_discount_factor(column)
        if role == "agent" and column.dtype.kind == "U":
            # `to_ids` also turns fractional numbers into text, and those are no agent ids.
            return not isinstance(values.to_columns(role, raw)[role], np.ndarray)
        return True

    def _scalar(self, role: str, source: str, raw: Any) -> Array:
        if role in roles.IDS and pa.types.is_decimal(getattr(raw, "type", pa.null())):
            raw = scalars.exact_decimals(raw)
        columns = values.to_columns(role, raw, keep_times=role in ("t", "order_by"))
        if role not in roles.IDS:
            columns = with_printed_parsed(columns)
        if list(columns) != [role]:
            found = f"the part '{next(iter(columns))}'" if columns else "none"
            hint = "from pandas, write JSON with orient='records'"
            raise BadRowError(0, f"expected one value, but found {found} ({hint})")
        is_order = role in ("t", "order_by")
        column = self._step_index(source, columns[role]) if is_order else columns[role]
        result = _SCALARS[role](column)
        if role in roles.IDS and (kind := self._features.settled_kind(source)):
            self.kinds[source] = kind
            return scalars.as_names(result) if kind == NAME and result.dtype.kind == "U" else result
        return result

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
        """Reads a flag that is logged only when it is true, so that a missing value means false.

        If the column also holds false values, a missing one is an error.
        """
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
                return values.to_columns(ours, raws[source], keep_missing=True)
        except BadRowError:
            self._left_out |= dict.fromkeys(raws, "its values are unlike each other")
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
                problem = f"column 'next_{name}': expected {expected}, found {found}"
                raise BadRowError(0, problem, "Name the same columns for obs and next_obs.")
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

    def _hints(self) -> Columns:
        """The hints for the first pass, from the unused and the observed columns.

        A column that the user named is not watched, unless it is part of the observation.
        """
        role_of = roles.roles_by_source(self.sources)
        unused = {
            name: raw
            for name, raw in self._table.items()
            if name not in role_of and not roles.is_chosen(name, self._options)
        }
        said_unused = roles.names_of(self._options.columns.get(UNUSED, ()))
        observed = {
            name: self._table[name]
            for name, role in role_of.items()
            if role == "obs" and name not in said_unused
        }
        return hints.watched(unused, observed)


def _shape_or_type(column: Column) -> str:
    return str(column.shape[1:] if isinstance(column, np.ndarray) else column.type)
