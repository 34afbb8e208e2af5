"""The index of step tables: runs of rows that plainly follow one another."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT, Block, ReadWarning, row_type
from offline_rl.data.tables import roles

RUN = np.dtype(
    [
        ("piece", "i4"),
        ("file", "i4"),
        ("length", "i4"),
        # How many bad records were skipped before this run.
        ("skips", "i4"),
        ("row", "i8"),
        ("id", "i8"),
        ("agent", "u8"),
        ("t", "f8"),
        ("ended", "?"),
        ("has_next", "?"),
        # Fingerprints: the first observation, the first step, and the observation after the last.
        ("first_obs", "u8"),
        ("first_step", "u8"),
        ("next_obs", "u8"),
    ]
)


@dataclasses.dataclass
class SliceIndex:
    runs: Array
    # Each distinct set of columns, as empty columns, with the place where it first appears.
    forms: dict[str, Columns]
    label: str
    nbytes: int
    notes: list[ReadWarning]
    policies: set[str]


def index_piece(blocks: Iterable[Block], row_by_row: bool, by_record: bool) -> SliceIndex:
    """`by_record`: where nothing else tells, a record of several steps is an episode."""
    index = SliceIndex(np.empty(0, RUN), {}, "", 0, [], set())
    runs, skips, seen = [index.runs], 0, []
    for block in blocks:
        if isinstance(block, ReadWarning):
            index.notes += [] if block in index.notes[-8:] else [block]
            skips += block.skipped
            continue
        assert isinstance(block, dict)
        index.label = block[column_names.FILE][0].as_py()
        schema = {n: (row_type(c), getattr(c, "dtype", None)) for n, c in block.items()}
        if schema not in seen:
            seen.append(schema)
            place = f"{index.label} {block[column_names.ROW][0]}"
            index.forms[place] = cols.take_all(block, np.empty(0, np.int64))
        index.nbytes += cols.nbytes(block)
        index.policies |= (
            set(np.unique(block["policy"]).astype(str).tolist()) if "policy" in block else set()
        )
        runs.append(_runs(block, row_by_row, by_record))
        runs[-1]["skips"] = skips
    index.runs = np.concatenate(runs)
    return index


def _runs(steps: Columns, row_by_row: bool, by_record: bool) -> Array:
    ended = steps["terminated"] | steps["truncated"]
    if by_record and "episode_id" not in steps and "t" not in steps:
        ended |= _at_edge_of_long_record(steps[column_names.ROW]) & ~steps[HAS_NEXT]
    observations = column_names.under("obs", steps)
    follows = ~ended[:-1] & (not row_by_row)
    for name in {"episode_id", "agent", "policy"} & set(steps):
        follows &= steps[name][1:] == steps[name][:-1]
    environments = [name for name in steps if roles.plain(name) in roles.ENVIRONMENT]
    for name in environments:
        follows &= _equal(steps[name][:-1], steps[name][1:])
    if "t" in steps:
        follows &= np.diff(steps["t"].astype(np.float64)) == 1
    if steps[HAS_NEXT].any():
        for name in observations:
            follows &= _equal(steps[f"next_{name}"][:-1], steps[name][1:]) | ~steps[HAS_NEXT][:-1]
    first = np.flatnonzero(np.append(True, ~follows))
    last = np.append(first[1:], len(ended)) - 1

    def fingerprint(chosen: Sequence[str], rows: Array) -> Array:
        return mix(*(cols.fingerprint(cols.take(steps[name], rows)) for name in sorted(chosen)))

    def key(name: str) -> Array:
        values = steps[name][first]
        return cols.fingerprint(values).view(np.int64) if values.dtype.kind == "U" else values

    runs = np.zeros(len(first), RUN)
    runs["length"], runs["row"] = last - first + 1, steps[column_names.ROW][first]
    runs["ended"], runs["has_next"] = ended[last], steps[HAS_NEXT][last]
    runs["id"] = key("episode_id") if "episode_id" in steps else 0
    actors = [key(name) for name in ("agent", "policy") if name in steps]
    runs["agent"] = mix(*actors, fingerprint(environments, first))
    runs["t"] = steps["t"][first] if "t" in steps else 0
    runs["first_obs"] = fingerprint(observations, first)
    runs["next_obs"] = fingerprint([f"next_{name}" for name in observations], last)
    if row_by_row:
        outcome = column_names.under("action", steps) + column_names.under("reward", steps)
        runs["first_step"] = mix(runs["first_obs"], fingerprint(outcome, first), ended)
    return runs


def _at_edge_of_long_record(record: Array) -> Array:
    """The last step of each record of several steps, and the step before its first."""
    goes_on = np.append(record[1:] == record[:-1], False)
    return np.asarray(~goes_on & (np.roll(goes_on, 1) | np.append(goes_on[1:], False)))


def _equal(left: Column, right: Column) -> Array:
    if not len(left):
        return np.empty(0, bool)
    if isinstance(left, np.ndarray):
        same = cols.comparable(left) == cols.comparable(right)
    else:
        same = np.asarray(pc.equal(images.frames(left), images.frames(pa.array(right))))
    return same.reshape(len(left), -1).all(axis=1)
