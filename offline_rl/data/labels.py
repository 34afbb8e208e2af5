"""Labels: text, ids with gaps, and one-hot vectors. A model sees each as its position in a list."""

import collections
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import BadRowError, DataError, UserError, abridged
from offline_rl.core.specs import Array, Space, Spaces, Spec
from offline_rl.data.source import Source
from offline_rl.data.stats import (
    MOST_COUNTED,
    DatasetStats,
    is_one_hot,
    with_content_hashes,
)
from offline_rl.data.tables import scalars
from offline_rl.data.tables.packed import plain_dtype

UNKNOWN = -1
TEXT = "str"
# The most labels of an observation, and of an action that is not said to be discrete.
MOST_LABELS = 1024
# Integer actions are ids if their range is at least `_SPARSITY` times the number of distinct
# values, and at least `_SMALL_RANGE`.
_SPARSITY = 4
_SMALL_RANGE = 64
_LABELS_SHOWN = 8
_WORDS = re.compile(r"[^\W\d_]{2,}([\s_-].*)?")


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """A column's labels, in order. Those of a one-hot column are the positions of the 1."""

    labels: tuple[Any, ...]
    # The shape and dtype of a stored row.
    shape: tuple[int, ...] = ()
    dtype: str = TEXT
    is_one_hot: bool = False
    # Whether the training data had labels besides these, which the model saw as `UNKNOWN`.
    has_others: bool = False

    @property
    def space(self) -> Space:
        """The Discrete space of the codes."""
        return Space.of(True, (), "int64", 0, len(self.labels) - 1)

    @property
    def rows(self) -> Array:
        """The stored form of each label."""
        if self.is_one_hot:
            return np.eye(len(self.labels), dtype=self.dtype)
        return np.array(self.labels, self.dtype).reshape(-1, *self.shape)

    def encode(self, column: Column) -> Array:
        """Each row's position among the labels, or `UNKNOWN`."""
        if self.is_one_hot:
            rows = scalars.to_numbers(column).reshape(len(column), -1)
            is_known = is_one_hot(rows) & (rows.shape[1] == len(self.labels))
            return np.where(is_known, rows.argmax(axis=1), UNKNOWN)
        if self.dtype == TEXT:
            return self._encode_text(scalars.to_text(column))
        numbers = scalars.to_scalars(column)
        known = np.array(self.labels, self.dtype)
        codes = np.searchsorted(known, numbers).clip(max=len(known) - 1)
        return np.where(known[codes] == numbers, codes, UNKNOWN)

    def _encode_text(self, texts: pa.Array) -> Array:
        """Text that is no label matches one that differs only in case or in spaces around it."""
        labels = pa.array(self.labels, pa.large_string())
        codes = pc.index_in(texts, labels)
        if codes.null_count:
            trimmed = pc.index_in(pc.utf8_trim_whitespace(texts), pc.utf8_trim_whitespace(labels))
            plain = _plain(labels).to_pylist()
            counts = collections.Counter(plain)
            clear = pa.array([each if counts[each] == 1 else None for each in plain], labels.type)
            codes = pc.coalesce(codes, trimmed, pc.index_in(_plain(texts), clear, skip_nulls=True))
        return np.array(codes.fill_null(UNKNOWN), np.int64)

    def __str__(self) -> str:
        if not self.labels:
            return "text that never repeats"
        if self.is_one_hot:
            return f"one-hot, with {len(self.labels)} choices"
        return f"one of {abridged([repr(label)[:40] for label in self.labels], _LABELS_SHOWN)}"

    @staticmethod
    def from_json(fields: Mapping[str, Any]) -> "Vocabulary":
        dtype = fields["dtype"] if fields["dtype"] == TEXT else plain_dtype(fields["dtype"]).name
        labels, shape = tuple(fields["labels"]), tuple(fields["shape"])
        return Vocabulary(labels, shape, dtype, fields["is_one_hot"], fields["has_others"])


def _plain(texts: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_trim_whitespace(texts))


# By column name.
Labels = dict[str, Vocabulary]


def labelled_columns(
    stats: DatasetStats, specs: Mapping[str, Spec], declared: Spaces, action_space: str = "auto"
) -> list[str]:
    """The columns to encode as labels: all text, and actions that are ids or one-hot vectors."""
    names = text_columns(specs)
    # A mask has an entry for every number, so the numbers have to stay as they are.
    has_mask = any(name.endswith("action_mask") for name in specs)
    for name in column_names.under("action", stats.ranges):
        if name in declared or action_space == "continuous":
            continue
        if stats.one_hot.get(name):
            is_labelled = action_space == "auto"
        elif action_space == "discrete":
            is_labelled = specs[name].nbytes == np.dtype(specs[name].dtype).itemsize
        else:
            is_labelled = not has_mask and _are_ids(name, stats, specs[name])
        if is_labelled:
            names.append(name)
    return names


def text_columns(specs: Mapping[str, Spec]) -> list[str]:
    names = [*column_names.under("obs", specs), *column_names.under("action", specs)]
    return [name for name in names if specs[name].encoding == "text" and not specs[name].shape]


def _are_ids(name: str, stats: DatasetStats, spec: Spec) -> bool:
    counts = stats.counts.get(name)
    low, high, is_whole = stats.ranges[name]
    if counts is None or not is_whole or len(counts) > MOST_LABELS:
        return False
    if spec.is_float:
        # A table stores ids as floats if one is missing. Real quantities would seldom be a few
        # large whole numbers that keep repeating.
        return bool(
            low[0] >= 0 and high[0] >= 256 and len(counts) <= min(_SMALL_RANGE, stats.steps / 3)
        )
    return bool(high[0] - min(low[0], 0) >= max(_SMALL_RANGE, _SPARSITY * len(counts)))


def fit(
    names: list[str],
    stats: DatasetStats,
    specs: Mapping[str, Spec],
    keeps_unique: bool = False,
) -> Labels:
    """The vocabularies of these columns, from the data that `stats` is of.

    Unless `keeps_unique`, an observation's text that only one row has is no label. It teaches a
    model nothing, and may be a name or a note that must not be saved with the policy.
    """
    labels = {}
    for name in names:
        spec = specs[name]
        if stats.one_hot.get(name):
            labels[name] = Vocabulary(tuple(range(spec.shape[0])), spec.shape, spec.dtype, True)
            continue
        counts = stats.counts.get(name)
        is_action = column_names.root(name) == "action"
        if counts is None or (is_action and len(counts) > MOST_COUNTED):
            raise UserError(
                f"'{name}' has more than {MOST_COUNTED:,} different values, too many to be "
                "choices. If they are amounts, read them with --kind action=number (kinds=), and "
                "train with --action-space continuous (action_space=)."
            )
        if spec.encoding:
            counts = _with_one_spelling(counts)
        kept = sorted(counts)
        if not is_action:
            repeated = {label: n for label, n in counts.items() if n > 1 or keeps_unique}
            kept = _commonest(repeated)
        dtype = TEXT if spec.encoding else spec.dtype
        labels[name] = Vocabulary(
            tuple(kept), spec.shape, dtype, has_others=len(kept) < len(counts)
        )
    return labels


def _with_one_spelling(counts: collections.Counter[str]) -> collections.Counter[str]:
    """Merges spellings such as `Call` and `call ` into the commonest one.

    Case is ignored only in plain words, since it matters in codes such as `Bxc3`.
    """
    merged: collections.Counter[str] = collections.Counter()
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        word = label.strip()
        plain = word.lower() if _WORDS.fullmatch(word) else word
        merged[spellings.setdefault(plain, label)] += counts[label]
    return merged


def _commonest(counts: Mapping[Any, int]) -> list[Any]:
    return sorted(sorted(counts, key=lambda label: (-counts[label], label))[:MOST_LABELS])


def draft_coder(source: Source, specs: Mapping[str, Spec]) -> "LabelCoder":
    """A coder that knows only the labels of the first steps, for a trial run of the connectors."""
    names = text_columns(specs)
    if not names:
        return LabelCoder({})
    stats = DatasetStats.of(source.example, {})
    return LabelCoder(fit(names, stats, specs, keeps_unique=True))


def coded(source: Source, coder: "LabelCoder") -> Source:
    """The source with codes in the place of its labels."""
    if not coder.labels and not coder.as_numbers:
        return source
    spaces = source.spaces | action_spaces(coder.labels)
    # The example may be an episode that is left out for its unknown action.
    example = dataclasses.replace(coder, checks_actions=False)(source.example)
    return dataclasses.replace(source.transformed(coder, example), spaces=spaces)


def action_spaces(labels: Labels) -> Spaces:
    return {name: labels[name].space for name in column_names.under("action", labels)}


@dataclasses.dataclass(frozen=True)
class LabelCoder:
    """Replaces a block's labels with their codes."""

    labels: Labels
    # Text that a policy takes as numbers, such as actions `yes` and `no` for 1 and 0.
    as_numbers: tuple[str, ...] = ()
    # Gives a mask of the episodes that may be dropped if they take an unknown action. In any other
    # episode, an unknown action is an error.
    may_drop: Callable[[Episodes], Array] | None = None
    # Off while it is not yet known which episodes are held out.
    checks_actions: bool = True

    @staticmethod
    def for_policy(
        labels: Labels, inputs: Collection[str], specs: Mapping[str, Spec]
    ) -> "LabelCoder":
        """For data with these `specs`, and a trained policy whose chain has these `inputs`."""
        as_numbers = [name for name in text_columns(specs) if name in inputs and name not in labels]
        return LabelCoder(
            {name: labels[name] for name in labels if name in specs}, tuple(as_numbers)
        )

    def __call__(self, block: Episodes) -> Episodes:
        # Which episodes are held out must not depend on their codes.
        columns = dict(with_content_hashes(block).columns)
        for name in [*self.labels, *self.as_numbers]:
            try:
                convert = self.labels[name].encode if name in self.labels else scalars.to_numbers
                columns[name] = convert(cols.unpacked(columns[name]))
            except BadRowError as error:
                raise block.error_at(name, error) from error
        has_unknown = np.zeros(len(block), bool)
        checked = column_names.under("action", self.labels) if self.checks_actions else []
        for name in checked:
            is_unknown = columns[name] == UNKNOWN
            has_unknown |= np.logical_or.reduceat(is_unknown, block.offsets[:-1])
            if is_unknown.any() and self.may_drop is not None:
                is_unknown &= np.repeat(~self.may_drop(block), block.lengths)
            if is_unknown.any():
                raise DataError(
                    f"{block.place(name, int(is_unknown.argmax()))}: the policy has no such "
                    f"action. Its '{name}' is {self.labels[name]}. Leave such episodes out with "
                    "Dataset.filter, or train a new policy."
                )
        result = block.replace(columns=columns)
        return result.select(np.flatnonzero(~has_unknown)) if has_unknown.any() else result
