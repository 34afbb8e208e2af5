"""Puts segments in the order of their trajectories and steps, and leaves out copies.

A trajectory is the rows of one id, agent and environment. It may hold several episodes.
"""

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.randomness import mix
from offline_rl.core.specs import Array
from offline_rl.data.questions import Answer
from offline_rl.data.reading import INDEX, is_time
from offline_rl.data.stitching.findings import NEWEST_FIRST, Findings, unused
from offline_rl.data.stitching.indexing import TableIndex

_PER_FILE = Answer("ids start again in each file", {"episode_ids": "per_file"})
# Without an index, shorter episodes may be alike by chance.
_SHORTEST_SURE_COPY = 3


def by_trajectory(segments: Columns, per_file: bool) -> Columns:
    """Sorts the segments by trajectory, stably, and numbers those in a column `trajectory`."""
    keys = [segments[name] for name in ("actor", "id", *(["file"] if per_file else []))]
    order = np.lexsort(keys)
    changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
    return _taken(segments, order) | {"trajectory": cols.offsets_of(changes).astype(np.int32)}


def same(segments: Columns, name: str) -> Array:
    """For each segment but the last: whether the next has the same value of this field."""
    return np.asarray(segments[name][1:] == segments[name][:-1])


def advances(segments: Columns) -> Array:
    """For each segment but the last: how far `t` moves from its last row to the next's first."""
    return np.asarray(np.diff(segments["t"]) - segments["length"][:-1] + 1)


def is_clock(index: TableIndex) -> bool:
    """Whether `t` is a time or a sort key, which two steps may share, and not a step counter."""
    kind = index.reading.kinds.get(index.source("t").partition(",")[0].removeprefix("-"))
    is_whole = (index.segments["t"] % 1 == 0).all()
    return "order_by" in index.reading.roles or is_time(kind) or (kind != INDEX and not is_whole)


def by_step(segments: Columns, found: Findings) -> Columns:
    """Sorts each trajectory by `t`, unless it starts again there. Copies of a step are left out."""
    in_order = _taken(segments, np.lexsort((segments["t"], segments["trajectory"])))
    if not _goes_back(in_order).any():
        return in_order
    # Some value of `t` comes twice in one trajectory.
    index = found.index
    is_copy = _copied_steps(segments, in_order, found)
    if is_copy.any():
        found.decisions.append(f"{is_copy.sum():,} rows repeat a step exactly, and are left out")
        return by_step(_taken(segments, np.flatnonzero(~is_copy)), found)

    goes_back = _goes_back(segments)
    falls = goes_back & (advances(segments) < 0)
    rises = segments["length"].sum() - segments["trajectory"][-1] - 1 - goes_back.sum()
    is_backwards = falls.sum() > rises and not found.options.newest_first
    if is_clock(index):
        goes_back = falls
    lowest = np.full(segments["trajectory"][-1] + 1, np.inf)
    np.minimum.at(lowest, segments["trajectory"], segments["t"])
    is_first_step = segments["t"] == lowest[segments["trajectory"]]
    is_odd = goes_back & ~is_first_step[1:]
    if not is_backwards and index.has_ids:
        starts_in_order = is_first_step[np.append(True, ~same(segments, "trajectory"))].all()
        may_reuse_ids = found.options.episode_ids != "global"
        if may_reuse_ids and not is_odd.any() and (starts_in_order or not is_clock(index)):
            return segments
        if is_clock(index):
            return in_order
    elif not is_backwards:
        # A log with no ids may lack the first steps of a few episodes.
        is_odd &= ~segments["ended"][:-1] & same(segments, "file")
        if is_odd.sum() <= 0.1 * segments["length"].sum():
            return segments
        if "order_by" in index.reading.roles:
            return in_order
    _ask_of_repeats(segments, is_odd if is_odd.any() else goes_back, is_backwards, found)
    return segments


def _ask_of_repeats(segments: Columns, where: Array, is_backwards: bool, found: Findings) -> None:
    index = found.index
    source = index.source("t", "order_by")
    answers = [*found.as_ids(), *found.as_orders(), unused(*source.split(","))]
    problem = (
        f"'{source}' repeats or goes back, and the order of the rows does not tell their episodes "
        "apart. A column that does can be named with --column episode_id=SOURCE, or env_id=SOURCE "
        "for environments that take turns"
    )
    is_per_file = False
    if index.has_ids and found.options.episode_ids == "auto":
        in_files = by_trajectory(segments, per_file=True)
        in_files = _taken(in_files, np.lexsort((in_files["t"], in_files["trajectory"])))
        first_steps = in_files["t"][np.append(True, ~same(in_files, "trajectory"))]
        is_per_file = not _goes_back(in_files).any() and np.ptp(first_steps) == 0
        answers.insert(0, _PER_FILE)
    if is_backwards:
        answers.insert(0, NEWEST_FIRST)
    place = index.place(segments, np.append(False, where))
    found.ask("repeats", "order", place, problem, answers, is_backwards or is_per_file)


def _goes_back(segments: Columns) -> Array:
    """For each segment but the last: whether the next starts no later than it ends."""
    return np.asarray(same(segments, "trajectory") & (advances(segments) <= 0))


def _copied_steps(segments: Columns, in_order: Columns, found: Findings) -> Array:
    """A mask of the segments that are exact copies of a step.

    If all of an id's repeated steps agree, any repeat counts. Otherwise only a row that directly
    follows its original does. Comparing needs one-row segments, so it may ask for a finer index.
    """
    repeats = _goes_back(in_order)
    is_comparable = same(in_order, "length") | (in_order["ended"][1:] & in_order["ended"][:-1])
    differs = ~same(in_order, "first_obs") | (is_comparable & ~same(in_order, "content"))
    compared = in_order
    if not found.index.has_ids or (repeats & same(in_order, "t") & differs).any():
        compared = segments
        repeats = same(segments, "trajectory") & same(segments, "file") & (advances(segments) == 0)
        # Equal one-step episodes are not copies, and nor are equal steps with the same clock time.
        repeats &= ~(segments["ended"][:-1] & (segments["t"][1:] == segments["t"].min()))
        repeats &= not is_clock(found.index)
    if (repeats & (compared["length"][1:] + compared["length"][:-1] > 2)).any():
        each_row = Answer("", {"row_by_row": True})
        found.ask("row by row", "order", "", "", [each_row], is_settled=True)
        return np.zeros(len(segments["t"]), bool)
    is_copy = repeats & same(compared, "first_obs") & same(compared, "content")
    return np.isin(segments["number"], compared["number"][1:][is_copy])


def without_copied_episodes(segments: Columns, found: Findings) -> Columns:
    """Leaves out episodes that repeat another one, id and all."""
    # A piece is the part of an episode that one file has.
    goes_on = same(segments, "trajectory") & same(segments, "file") & ~segments["starts"][1:]
    goes_on &= ~segments["is_final"][:-1] & (~segments["ended"][:-1] | segments["is_final"][1:])
    if found.index.has_t:
        goes_on &= advances(segments) > 0
    first = np.flatnonzero(np.append(True, ~goes_on))
    ids = mix(segments["id"][first], segments["actor"][first])
    if len(np.unique(ids)) == len(ids):
        return segments
    lengths = np.add.reduceat(segments["length"], first)
    content = np.add.reduceat(segments["content"], first)
    t = segments["t"][first].view(np.int64) if found.index.has_t else 0
    first_obs = segments["first_obs"][first]
    hashes = mix(ids, first_obs, t)

    # A log that was exported in mid-episode has only that episode's start, so a piece is a copy of
    # the longest one with the same id and first step. If first observations repeat a lot, or whole
    # pieces with one start differ later, only exact copies count.
    longest_first = np.lexsort((-lengths, hashes))
    _, opens, group = np.unique(hashes[longest_first], return_index=True, return_inverse=True)
    longest = longest_first[opens][group][np.argsort(longest_first)]
    is_whole = np.logical_or.reduceat(segments["ended"], first) | (lengths == lengths[longest])
    starts_vary = len(np.unique(first_obs)) >= max(2, 0.9 * len(opens))
    if not starts_vary or (is_whole & (content != content[longest])).any():
        _, opens, group = np.unique(mix(hashes, lengths, content), True, True)
        longest = opens[group]
    is_copy = longest != np.arange(len(first))

    # Where an id serves many episodes, two may well be alike. Then only a whole file is a copy.
    files = segments["file"][first]
    if len(np.unique(ids)) < len(opens):
        is_from_other_file = files[longest] != files
        is_copy &= ~np.isin(files, files[~is_from_other_file])
    if not (is_copy & (lengths >= _SHORTEST_SURE_COPY)).any():
        return segments
    is_left_out = is_copy[cols.offsets_of(~goes_on)]
    found.decisions.append(
        f"{is_copy.sum():,} episodes are copies of others, and are left out; the first "
        f"is at {found.index.place(segments, is_left_out)}"
    )
    return _taken(segments, np.flatnonzero(~is_left_out))


def _taken(segments: Columns, order: Array) -> Columns:
    is_as_it_is = len(order) == len(segments["row"]) and (np.diff(order) == 1).all()
    return segments if is_as_it_is else cols.take_all(segments, order)
