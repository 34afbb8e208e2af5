"""Encodes logged columns and players' actions as the arrays that the estimators take."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import UserError
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.tables import scalars
from offline_rl.evaluation.deciding import DRAWS
from offline_rl.evaluation.log import NEVER_LOGGED, Actions, Decisions

# The widest one-hot encoding of a column: in general, and if that column is the whole state.
_MOST_LABELS, _MOST_STATES = 32, 512


def states(columns: Sequence[Column]) -> Array:
    """`[steps, F]`: labels and ids as one-hot vectors, and missing numbers as means with flags."""
    most = _MOST_STATES if len(columns) == 1 else _MOST_LABELS
    parts = []
    for column in columns:
        if isinstance(column, pa.Array):
            parts.append(_one_hot(scalars.distinct_values(column)[1], most))
            continue
        numbers = column.reshape(len(column), -1).astype(np.float32)
        is_missing = ~np.isfinite(numbers)
        means = np.where(is_missing, 0, numbers).sum(0) / np.maximum(1, (~is_missing).sum(0))
        parts += [np.where(is_missing, means, numbers), is_missing[:, is_missing.any(0)]]
        if column.dtype.kind in "iu" and numbers.shape[1] == 1:
            values, codes = np.unique(numbers, return_inverse=True)
            if 2 < len(values) <= most:
                parts.append(_one_hot(codes.ravel(), most))
    return np.hstack(parts, dtype=np.float32)


def _one_hot(codes: Array, most: int) -> Array:
    return np.asarray(codes[:, None] == np.argsort(-np.bincount(codes), kind="stable")[:most])


class ActionCoder:
    """Encodes any player's actions as `Actions`, with the log's numbering, mean and spread.

    Args:
        logged: The log's action columns.
        discrete: The names of the discrete ones.
    """

    def __init__(self, logged: Columns, discrete: Container[str]) -> None:
        rows = {name: _as_array(column)[:, None] for name, column in logged.items()}
        self._discrete = [name for name in rows if name in discrete]
        self._continuous = [name for name in rows if name not in discrete]
        self.amount_names = [
            f"{name}[{index}]" if rows[name][0].size > 1 else name
            for name in self._continuous
            for index in range(rows[name][0].size)
        ]

        # Each entry of a discrete part has its own values, and each combination is a choice.
        entries = self._entries(rows)
        self._values = [np.unique(entry) for entry in entries]
        keys = self._keys(rows)
        self._known, firsts, counts = np.unique(keys, return_index=True, return_counts=True)
        commonest_first = np.argsort(-counts, kind="stable")
        self._choices = np.argsort(commonest_first)
        # For each choice: the value of each entry.
        self.labels = [
            [entry[first, 0].item() for entry in entries] for first in firsts[commonest_first]
        ]

        amounts = self._amounts(rows)[:, 0]
        self._mean = amounts.mean(0)
        self.spread = np.where(np.ptp(amounts, axis=0) > 0, amounts.std(0), 1)
        self.logged = self(rows).take(np.s_[:, 0])

    def __call__(self, drawn: Mapping[str, Array]) -> Actions:
        """`drawn` has each part as `[steps, draws, ...]`."""
        keys = self._keys(drawn)
        at = np.searchsorted(self._known, keys).clip(max=len(self._known) - 1)
        choice = np.where(self._known[at] == keys, self._choices[at], NEVER_LOGGED)
        amounts = (self._amounts(drawn) - self._mean) / self.spread
        return Actions(choice, amounts.astype(np.float32))

    def random(self, mask: Array | None) -> Decisions:
        """Uniform play over the logged choices that `mask` allows and the logged amounts' range."""
        rng = np.random.default_rng(0)
        steps, size = self.logged.amounts.shape
        # Evenly spaced draws from a random start cover the distribution well.
        uniform = (rng.random((steps, 1, 1 + size)) + np.arange(DRAWS)[:, None] / DRAWS) % 1
        counts = np.full((steps, 1), len(self.labels))
        choice = (uniform[..., 0] * counts).astype(np.int64)
        values = np.array(self.labels)
        if mask is not None and values.shape[1:] == (1,) and values.dtype.kind in "iu":
            is_allowed = mask[:, values[:, 0]] != 0
            counts = np.maximum(1, is_allowed.sum(1, keepdims=True))
            allowed_first = np.argsort(~is_allowed, axis=1, kind="stable")
            choice = np.take_along_axis(allowed_first, (uniform[..., 0] * counts).astype(int), 1)
        low, widths = self.logged.amounts.min(0), np.ptp(self.logged.amounts, axis=0)
        amounts = (low + widths * uniform[..., 1:]).astype(np.float32)
        log_volume = np.log((widths * self.spread)[widths > 0]).sum()
        return Decisions(Actions(choice, amounts), -np.log(counts[:, 0]) - log_volume)

    def _entries(self, drawn: Mapping[str, Array]) -> list[Array]:
        """Each entry of the discrete parts, as `[steps, draws]`."""
        parts = [drawn[name].reshape(*drawn[name].shape[:2], -1) for name in self._discrete]
        return [entry for part in parts for entry in np.moveaxis(part, -1, 0)]

    def _keys(self, drawn: Mapping[str, Array]) -> Array:
        """`[steps, draws]`: a hash of the discrete parts."""
        shape = next(iter(drawn.values())).shape[:2]
        pairs = zip(self._entries(drawn), self._values, strict=True)
        codes = [_codes(entry, values).ravel() for entry, values in pairs]
        return np.asarray(mix(np.zeros(shape, np.int64).ravel(), *codes).reshape(shape))

    def _amounts(self, drawn: Mapping[str, Array]) -> Array:
        shape = next(iter(drawn.values())).shape[:2]
        parts = [np.zeros((*shape, 0))]
        for name in self._continuous:
            if drawn[name].dtype.kind == "U":
                raise UserError(f"Expected numbers for '{name}', but found {drawn[name].flat[0]}.")
            parts.append(drawn[name].reshape(*shape, -1))
        return np.concatenate(parts, -1, dtype=np.float64)


def _as_array(column: Column) -> Array:
    if isinstance(column, np.ndarray):
        return column
    texts, codes = scalars.distinct_values(column)
    return np.asarray(np.array(texts)[codes])


def _codes(given: Array, values: Array) -> Array:
    """The index in `values` of each given value, or `len(values)` if it is not there.

    A value with no exact match is matched loosely, so that `Yes ` finds `yes`.
    """
    exact = {value: code for code, value in enumerate(values.tolist())}
    loose = {_loosely(value): code for value, code in exact.items()}
    distinct, index = np.unique(given, return_inverse=True)
    codes = [exact.get(each, loose.get(_loosely(each), len(exact))) for each in distinct.tolist()]
    return np.asarray(np.array(codes)[index].reshape(given.shape))


def _loosely(value: Any) -> Any:
    number = scalars.as_number(value) if isinstance(value, str) else value
    return scalars.word(value) if number is None else float(np.float32(number))
