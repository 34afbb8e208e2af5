"""Puts segments in the order of their trajectories and steps."""

from typing import NamedTuple

import numpy as np

from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.reading import is_time
from offline_rl.data.stitching.evidence import Evidence


class RepeatedStepsError(Exception):
    """Step indices overlap, and telling why needs an index of every row."""


class Order(NamedTuple):
    # For each segment, the number of its trajectory.
    trajectory: Array
    # The segments' indices, by trajectory and then by step. Duplicates are left out.
    indices: Array
    # Whether that differs from their order in the files.
    is_shuffled: bool = False


def order_of(evidence: Evidence, row_by_row: bool) -> Order:
    trajectory = evidence.trajectories(per_file=evidence.id_scope == "per_file")
    in_files = Order(trajectory, np.argsort(trajectory, kind="stable"))
    if not evidence.has_t:
        return in_files
    segments = evidence.segments
    by_step = _by_step(segments, trajectory)
    is_shuffled = not np.array_equal(by_step.indices, in_files.indices)
    if not _overlaps(segments, by_step).any():
        return by_step._replace(is_shuffled=is_shuffled)

    # Some step index comes twice in one trajectory.
    lowest_t = np.full(trajectory.max() + 1, np.inf)
    np.minimum.at(lowest_t, trajectory, segments["t"])
    at_first_step = segments["t"] == lowest_t[trajectory]
    if is_time(evidence.t_kind) and not is_shuffled and not _repeats(segments, by_step).any():
        return in_files
    if not evidence.has_ids:
        _require_one_at_a_time(evidence, in_files, at_first_step)
        return in_files
    if evidence.id_scope != "global" and _ids_are_reused(segments, in_files, at_first_step):
        return in_files
    if evidence.id_scope == "auto":
        # Perhaps ids start again in each file, and the rows are shuffled within the files.
        by_file = _by_step(segments, evidence.trajectories(per_file=True))
        is_first = np.diff(by_file.trajectory[by_file.indices], prepend=-1) != 0
        if (
            not _overlaps(segments, by_file).any()
            and at_first_step[by_file.indices[is_first]].all()
        ):
            return by_file
    if not row_by_row:
        raise RepeatedStepsError
    return _without_duplicates(evidence, by_step)


def _by_step(segments: Array, trajectory: Array) -> Order:
    return Order(trajectory, np.lexsort((segments["t"], trajectory)))


def _overlaps(segments: Array, order: Order) -> Array:
    """Whether each segment but the first starts no later than the one before it ends."""
    first_t = segments["t"][order.indices]
    last_t = first_t + segments["length"][order.indices] - 1
    same_trajectory = np.diff(order.trajectory[order.indices]) == 0
    return np.asarray(same_trajectory & (first_t[1:] <= last_t[:-1]))


def _repeats(segments: Array, order: Order) -> Array:
    """Whether each segment but the first overlaps the one before it, and starts as it does."""
    first_obs = segments["first_obs"][order.indices]
    return np.asarray(_overlaps(segments, order) & (first_obs[1:] == first_obs[:-1]))


def _ids_are_reused(segments: Array, in_files: Order, at_first_step: Array) -> bool:
    """Whether the rows are in order, and each new use of an id starts from the first step."""
    restarts = _overlaps(segments, in_files)
    before = segments[in_files.indices[:-1]]
    after = segments[in_files.indices[1:]]
    # A first step that is logged twice in a row only looks like a restart.
    is_lone_step = (before["length"] == 1) & ~before["ended"]
    stutters = _repeats(segments, in_files) & is_lone_step & (before["file"] == after["file"])
    return bool(at_first_step[in_files.indices[1:][restarts]].all() and not stutters.any())


def _require_one_at_a_time(evidence: Evidence, in_files: Order, at_first_step: Array) -> None:
    """Refuses rows that are shuffled or interleaved, since without ids they cannot be joined."""
    before = evidence.segments[in_files.indices[:-1]]
    after = evidence.segments[in_files.indices[1:]]
    goes_back = _overlaps(evidence.segments, in_files) & ~at_first_step[in_files.indices[1:]]
    goes_back &= ~before["ended"] & (before["file"] == after["file"])
    if goes_back.sum() > 0.1 * evidence.rows:
        raise DataError(
            f"{evidence.place(after[goes_back.argmax()])}: the step index keeps repeating or going "
            "back, and no column says which episode a row is in. Name one with --column "
            "episode_id=SOURCE, or env_id=SOURCE for environments that take turns. If the "
            "column is no step index, rename it with --column NEW_NAME=SOURCE."
        )


def _without_duplicates(evidence: Evidence, by_step: Order) -> Order:
    """Leaves out exact copies of a step, and checks other repeats. Each segment must be one row."""
    before = evidence.segments[by_step.indices[:-1]]
    after = evidence.segments[by_step.indices[1:]]
    same_step = _overlaps(evidence.segments, by_step) & (before["t"] == after["t"])
    differ = same_step & (before["first_step"] != after["first_step"])
    if is_time(evidence.t_kind):
        finding = (
            "its time is that of another step of its episode. They keep their order in the file."
        )
        evidence.warn(after, differ, finding)
    elif differ.any():
        first = before[differ.argmax()]
        second = after[differ.argmax()]
        raise DataError(
            f"{evidence.place(first)} and {evidence.place(second)} are duplicates of step "
            f"{first['t']:g} of one episode id, with different values, and the order of the "
            "rows does not tell their episodes apart. Give each episode its own id, or use "
            "--episode-ids per_file (episode_ids=) if ids start again in each file."
        )
    exact = same_step & ~differ
    evidence.warn(after, exact, "an exact duplicate of an earlier step, which is read once.")
    return Order(by_step.trajectory, by_step.indices[np.append(True, ~exact)], is_shuffled=True)
