"""The index of step tables. Segments are stretches of rows that plainly follow each other."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images, memory
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.blocks import CLOCK, HAS_NEXT, IS_FINAL, Block, ReadWarning, row_type
from offline_rl.data.reading import Reading
from offline_rl.data.stitching import lookalikes
from offline_rl.data.tables import roles

SEGMENT = np.dtype(
    [
        ("slice", "i4"),
        ("file", "i4"),
        # Where its first row was read: an index into the labels, and the number that follows.
        ("label", "i4"),
        ("row", "i8"),
        ("length", "i4"),
        # How many bad records were skipped before it.
        ("skips", "i4"),
        # Its episode id: at first an index into the slice's, and then its rank among all.
        ("id", "i8"),
        # A hash of the agent, the policy and the environment.
        ("agent", "u8"),
        ("t", "f8"),
        ("first_clock", "f8"),
        ("last_clock", "f8"),
        ("starts", "?"),
        ("ended", "?"),
        ("has_next", "?"),
        # It is one row, which has no action.
        ("is_final", "?"),
        # Rows of other segments lie between its own.
        ("takes_turns", "?"),
        # Its rows hold nothing but zeros.
        ("is_blank", "?"),
        ("first_reward_is_zero", "?"),
        ("first_action_is_zero", "?"),
        ("last_action_is_zero", "?"),
        # Hashes of the first observation, the first step, and the observation after the last.
        ("first_obs", "u8"),
        ("first_step", "u8"),
        ("next_obs", "u8"),
    ]
)
# Neighbouring rows of one segment, and where in it they start. Most segments are one stretch.
STRETCH = np.dtype([("length", "i4"), ("segment", "i4"), ("position", "i4")])
# With fewer segments in a block, joining those that take turns saves nothing.
_FEWEST_JOINED = 1024
_FIELDS_OF_LAST_ROW = ("ended", "has_next", "last_clock", "last_action_is_zero", "next_obs")
# A segment is held as indexed, as joined and as sorted, beside the linker's own arrays.
_BYTES_A_SEGMENT = 4 * SEGMENT.itemsize


def require_room(segments: int, stretches: int, budget: int | None) -> None:
    memory.require(
        segments * _BYTES_A_SEGMENT + 2 * stretches * STRETCH.itemsize,
        budget,
        f"An index of {stretches:,} or more rows that do not follow each other",
        ", or sort the rows by episode and step",
    )


@dataclasses.dataclass
class SliceIndex:
    """What the first pass learns of one slice."""

    segments: Array = dataclasses.field(default_factory=lambda: np.empty(0, SEGMENT))
    # In the order of the rows.
    stretches: Array = dataclasses.field(default_factory=lambda: np.empty(0, STRETCH))
    # Such as `a.json, line`.
    labels: list[str] = dataclasses.field(default_factory=list)
    # The distinct episode ids of each block.
    ids: list[Array] = dataclasses.field(default_factory=list)
    # Each distinct set of columns, with no rows, by the place where it first appears.
    schemas: dict[str, Columns] = dataclasses.field(default_factory=dict)
    readings: list[Reading] = dataclasses.field(default_factory=list)
    warnings: list[ReadWarning] = dataclasses.field(default_factory=list)
    # By column.
    lookalikes: dict[str, ReadWarning] = dataclasses.field(default_factory=dict)
    policies: set[str] = dataclasses.field(default_factory=set)
    # Whether an end flag is set inside a record. Then records are chunks of a log, not episodes.
    ends_inside_a_record: bool = False
    nbytes: int = 0
    zero_rewards: int = 0
    zero_actions: int = 0


@dataclasses.dataclass(frozen=True)
class Indexer:
    """Cuts blocks of steps into segments."""

    # Makes a segment of every row, so that single rows can be compared.
    row_by_row: bool
    # Where nothing else tells, a record of several steps is an episode.
    by_record: bool
    budget: int | None = None

    def index(self, blocks: Iterable[Block]) -> Iterator[Columns | SliceIndex]:
        """Passes each block of steps on, and ends with the index of them all."""
        index = SliceIndex()
        parts = [index.segments]
        all_stretches = [index.stretches]
        skips = 0
        seen_types = []
        for block in blocks:
            if isinstance(block, ReadWarning):
                skips += block.skipped
                # Every block of a file may give the same one.
                if block not in index.warnings[-8:]:
                    index.warnings.append(block)
            elif isinstance(block, Reading):
                if block not in index.readings[-8:]:
                    index.readings.append(block)
            elif isinstance(block, dict):
                types = {
                    name: (row_type(column), getattr(column, "dtype", None))
                    for name, column in block.items()
                }
                if types not in seen_types and not block[IS_FINAL].all():
                    seen_types.append(types)
                    index.schemas[cols.origin_of(block, 0)] = _without_rows(block)
                segments = self._index_block(block, index)
                segments, stretches = self._join_interleaved(segments, has_t="t" in block)
                segments["skips"] = skips
                stretches["segment"] += sum(map(len, parts))
                parts.append(segments)
                all_stretches.append(stretches)
                require_room(sum(map(len, parts)), sum(map(len, all_stretches)), self.budget)
                yield block
        index.segments = np.concatenate(parts)
        index.stretches = np.concatenate(all_stretches)
        yield index

    def _join_interleaved(self, segments: Array, has_t: bool) -> tuple[Array, Array]:
        """Joins a block's segments that go on after rows of others, and gives their stretches.

        Otherwise a log of environments that take turns would need a segment for every row.
        """
        stretches = np.zeros(len(segments), STRETCH)
        stretches["length"] = segments["length"]
        stretches["segment"] = np.arange(len(segments))
        if self.row_by_row or len(segments) < _FEWEST_JOINED:
            return segments, stretches
        order = np.lexsort((segments["id"], segments["agent"]))
        ordered = segments[order]
        starts = np.append(True, ~_go_on(ordered[:-1], ordered[1:], has_t))
        firsts = np.flatnonzero(starts)
        lasts = np.append(firsts[1:], len(order)) - 1
        rows_before = cols.offsets_of(ordered["length"])
        joined = ordered[firsts]
        joined["length"] = rows_before[lasts + 1] - rows_before[firsts]
        joined["takes_turns"] = lasts > firsts
        for name in _FIELDS_OF_LAST_ROW:
            joined[name] = ordered[name][lasts]

        # Segments stay in the order of their first rows.
        by_first_row = np.argsort(order[firsts])
        group = np.cumsum(starts) - 1
        stretches["segment"][order] = np.argsort(by_first_row)[group]
        stretches["position"][order] = rows_before[:-1] - rows_before[firsts][group]
        return joined[by_first_row], stretches

    def _index_block(self, steps: Columns, index: SliceIndex) -> Array:
        zero_reward = _is_zero(steps, "reward")
        zero_action = _is_zero(steps, "action")
        ended = steps["terminated"] | steps["truncated"]
        if self.by_record and "episode_id" not in steps and "t" not in steps:
            in_same_record = _in_same_record(steps)
            index.ends_inside_a_record |= bool((ended & in_same_record).any())
            ended |= _at_edge_of_long_record(in_same_record) & ~steps[HAS_NEXT]
        may_be_blank = zero_action & ~ended
        if "reward" in steps:
            may_be_blank &= zero_reward
        is_blank = _blank_rows(steps, may_be_blank)

        same_episode = _in_same_episode(steps, ended)
        reading = index.readings[-1] if index.readings else Reading()
        index.lookalikes = lookalikes.find(steps, same_episode, reading) | index.lookalikes
        follows = same_episode & _observations_follow(steps) & (is_blank[1:] == is_blank[:-1])
        if CLOCK in steps:
            follows &= np.diff(steps[CLOCK]) >= 0
        if self.row_by_row:
            follows[:] = False
        first = np.flatnonzero(np.append(True, ~follows))
        last = np.append(first[1:], len(ended)) - 1

        segments = self._segments_of(steps, first, last, ended)
        labels = steps[column_names.FILE]
        segments["label"] = len(index.labels) + labels.indices.to_numpy()[first]
        if "episode_id" in steps:
            ids, positions = np.unique(steps["episode_id"][first], return_inverse=True)
            segments["id"] = sum(map(len, index.ids)) + positions
            index.ids.append(ids)
        segments["is_blank"] = is_blank[first]
        segments["first_reward_is_zero"] = zero_reward[first]
        segments["first_action_is_zero"] = zero_action[first]
        segments["last_action_is_zero"] = zero_action[last]
        index.labels += labels.dictionary.to_pylist()
        index.nbytes += cols.nbytes(steps)
        index.zero_rewards += int(zero_reward.sum())
        index.zero_actions += int(zero_action.sum())
        if "policy" in steps:
            index.policies.update(np.unique(steps["policy"]).astype(str).tolist())
        return segments

    def _segments_of(self, steps: Columns, first: Array, last: Array, ended: Array) -> Array:
        """The segments from rows `first` to rows `last`, with the fields that link them."""
        segments = np.zeros(len(first), SEGMENT)
        segments["length"] = last - first + 1
        segments["row"] = steps[column_names.ROW][first]
        segments["starts"] = steps["episode_start"][first]
        segments["ended"] = ended[last]
        segments["has_next"] = steps[HAS_NEXT][last]
        segments["is_final"] = steps[IS_FINAL][first]
        if "t" in steps:
            segments["t"] = steps["t"][first]
        segments["first_clock"] = steps[CLOCK][first] if CLOCK in steps else np.nan
        segments["last_clock"] = steps[CLOCK][last] if CLOCK in steps else np.nan
        actors = [_as_integers(steps[name][first]) for name in ("agent", "policy") if name in steps]
        segments["agent"] = mix(*actors, _hashes(steps, _environments(steps), first))
        segments["first_obs"] = _hashes(steps, column_names.under("obs", steps), first)
        segments["next_obs"] = _hashes(steps, column_names.under("next_obs", steps), last)
        if self.row_by_row:
            outcome = [*column_names.under("action", steps), *column_names.under("reward", steps)]
            segments["first_step"] = mix(
                segments["first_obs"], _hashes(steps, outcome, first), ended
            )
        return segments


def _go_on(before: Array, after: Array, has_t: bool) -> Array:
    """Whether each pair would have been one segment, had their rows been neighbours."""
    goes_on = ~(before["ended"] | before["is_final"] | before["is_blank"])
    goes_on &= ~(after["starts"] | after["is_final"] | after["is_blank"])
    goes_on &= (before["id"] == after["id"]) & (before["agent"] == after["agent"])
    goes_on &= ~before["has_next"] | (before["next_obs"] == after["first_obs"])
    goes_on &= np.isnan(before["last_clock"]) | (after["first_clock"] >= before["last_clock"])
    if has_t:
        goes_on &= after["t"] == before["t"] + before["length"]
    return np.asarray(goes_on)


def _without_rows(steps: Columns) -> Columns:
    kept = {name: column for name, column in steps.items() if name != CLOCK}
    return cols.take_all(kept, np.empty(0, np.int64))


def _in_same_episode(steps: Columns, ended: Array) -> Array:
    """For each row but the last: whether the ids, flags and index put the next in its episode."""
    is_final = steps[IS_FINAL]
    same = ~(ended[:-1] | is_final[:-1] | is_final[1:] | steps["episode_start"][1:])
    for name in roles.IDS:
        if name in steps:
            same &= steps[name][1:] == steps[name][:-1]
    for name in _environments(steps):
        same &= _equal_rows(steps[name][:-1], steps[name][1:])
    if "t" in steps:
        same &= np.diff(steps["t"].astype(np.float64)) == 1
    return np.asarray(same)


def _observations_follow(steps: Columns) -> Array:
    """For each row but the last: whether its `next_obs`, if it has one, is the next row's `obs`."""
    has_next = steps[HAS_NEXT][:-1]
    follows = np.ones(len(has_next), bool)
    if not has_next.any():
        return follows
    for name in column_names.under("obs", steps):
        follows &= _equal_rows(steps[f"next_{name}"][:-1], steps[name][1:])
    return np.asarray(follows | ~has_next)


def _environments(steps: Columns) -> list[str]:
    return [name for name in steps if roles.plain(name) in roles.ENVIRONMENT]


def _is_zero(steps: Columns, role: str) -> Array:
    """The rows in which all of a role's columns are zero."""
    columns = [steps[name] for name in column_names.under(role, steps)]
    count = len(steps[column_names.ROW])
    if not columns or not all(isinstance(column, np.ndarray) for column in columns):
        return np.zeros(count, bool)
    return _all_zero(columns, np.arange(count))


def _blank_rows(steps: Columns, candidates: Array) -> Array:
    """Those of the candidates whose observations are zeros. One number alone may well be 0."""
    names = [*column_names.under("obs", steps), *column_names.under("next_obs", steps)]
    columns = [steps[name] for name in names]
    if not all(isinstance(column, np.ndarray) for column in columns):
        return np.zeros_like(candidates)
    if sum(column[0].size for column in columns) <= 2:
        return np.zeros_like(candidates)
    return _all_zero(columns, np.flatnonzero(candidates))


def _all_zero(columns: list[Array], rows: Array) -> Array:
    """A mask over all rows, of those among `rows` that are zero in every column."""
    count = len(columns[0])
    for column in columns:
        flat = column.reshape(count, -1)
        # The first number rules out most rows, at little cost.
        rows = rows[flat[rows, 0] == 0]
        if flat.shape[1] > 1:
            rows = rows[~flat[rows].any(axis=1)]
    mask = np.zeros(count, bool)
    mask[rows] = True
    return mask


def _in_same_record(steps: Columns) -> Array:
    """For each row: whether the next is from the same record."""
    record = steps[column_names.ROW]
    label = steps[column_names.FILE].indices.to_numpy()
    return np.append((record[1:] == record[:-1]) & (label[1:] == label[:-1]), False)


def _at_edge_of_long_record(goes_on: Array) -> Array:
    """The last step of each record of several steps, and the step before its first."""
    is_last = ~goes_on & np.append(False, goes_on[:-1])
    is_before_first = ~goes_on & np.append(goes_on[1:], False)
    return np.asarray(is_last | is_before_first)


def _hashes(steps: Columns, names: Sequence[str], rows: Array) -> Array:
    return mix(*(cols.fingerprint(cols.take(steps[name], rows)) for name in sorted(names)))


def _as_integers(ids: Array) -> Array:
    return cols.fingerprint(ids).view(np.int64) if ids.dtype.kind == "U" else ids


def _equal_rows(left: Column, right: Column) -> Array:
    if not len(left):
        return np.empty(0, bool)
    if isinstance(left, np.ndarray):
        same = cols.comparable(left) == cols.comparable(right)
    else:
        same = np.asarray(pc.equal(images.frames(left), images.frames(pa.array(right))))
    # Few rows differ, and `all` along a short axis is slow.
    equal = np.ones(len(left), bool)
    equal[np.flatnonzero(~same) // (same.size // len(left))] = False
    return equal
