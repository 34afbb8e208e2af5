"""Decides which segments make up each episode, and reports where the evidence conflicts."""

import dataclasses
import shlex

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.bad_records import BadRecordError, skip_or_raise
from offline_rl.data.options import ReadOptions
from offline_rl.data.reading import INDEX, is_time
from offline_rl.data.stitching.evidence import Evidence
from offline_rl.data.stitching.ordering import Order

_OBS_IS_USED = "The obs column is the one used."


@dataclasses.dataclass
class Links:
    """Which episode each segment is in, and at which row of it."""

    # For each segment. One that is left out has episode -1.
    episode: Array
    position: Array
    # For each episode: its rows, its first step's index, and its first and last segment.
    lengths: Array
    first_step: Array
    first_segment: Array
    last_segment: Array
    # Whether the rows have a time order at all.
    ordered: bool


class Linker:
    """Decides for each two neighbouring segments, `before` and `after`, if they are one episode."""

    def __init__(self, evidence: Evidence, order: Order, options: ReadOptions) -> None:
        self._evidence = evidence
        self._order = order
        self._options = options
        in_order = evidence.segments[order.indices]
        self._before = before = in_order[:-1]
        self._after = after = in_order[1:]
        self._same_trajectory = np.diff(order.trajectory[order.indices]) == 0
        self._adjacent = (np.diff(order.indices) == 1) & ~before["takes_turns"]
        self._crosses_files = before["file"] != after["file"]
        self._chain_breaks = before["has_next"] & (before["next_obs"] != after["first_obs"])
        self._advance = after["t"] - (before["t"] + before["length"] - 1)
        is_over = before["ended"] | before["is_final"]
        # The pairs that the ids and flags would let join.
        self._may_join = self._same_trajectory & ~is_over & ~after["starts"]
        self._counts_steps = evidence.has_t
        self._ordered = True

    def link(self) -> Links:
        joined = self._join_by_step() if self._evidence.has_t else self._join_by_position()
        self._check_flags()
        if self._evidence.segments["is_final"].any():
            joined = self._attach_final_rows(joined)
        return self._number(joined)

    def _warn(self, where: Array, finding: str) -> None:
        self._evidence.warn(self._after, where, finding)

    def _warn_of_chain(self, where: Array, outcome: str) -> None:
        finding = f"the next_obs of the step before is not this obs. {outcome}"
        self._warn(where & self._chain_breaks, finding)

    def _join_by_step(self) -> Array:
        is_clock = is_time(self._evidence.t_kind)
        # Two steps may have the same time, but not the same index.
        is_forward = self._advance >= 0 if is_clock else self._advance > 0
        joined = self._may_join & is_forward
        gaps = joined & (self._advance != 1)
        links = joined.sum() + self._evidence.links_within_segments
        seldom_counts_in_ones = gaps.sum() > max(2, 0.9 * links)
        if is_clock or (seldom_counts_in_ones and self._evidence.t_kind != INDEX):
            self._counts_steps = False
            gaps = self._gaps_in_clock(joined)
        self._warn(gaps, "a gap in the step index. The episode is cut there.")
        self._warn_of_chain(joined & ~gaps, _OBS_IS_USED)
        return np.asarray(joined & ~gaps)

    def _gaps_in_clock(self, joined: Array) -> Array:
        """The joined pairs with a skipped record between them, or a gap in a regular clock."""
        after_skip = joined & (self._before["skips"] != self._after["skips"])
        # Within a segment the clock advances by one.
        ticks = np.append(self._advance[joined], np.ones(self._evidence.links_within_segments))
        if not len(ticks):
            return np.asarray(after_skip)
        tick = np.median(ticks)
        if tick > 0 and np.isclose(ticks, tick, rtol=0.01).mean() > 0.9:
            return np.asarray(after_skip | (joined & (self._advance > 1.5 * tick)))
        is_whole = (self._evidence.segments["t"] % 1 == 0).all()
        if is_whole and not is_time(self._evidence.t_kind):
            source = self._evidence.t_source
            self._warn(
                joined & (self._advance != 1) & ~self._before["has_next"],
                f"the step index '{source}' advances irregularly. It is read as a clock, so each "
                "row is taken to follow the one before. If steps were left out of the log, read "
                f"it with --kind {shlex.quote(source + '=index')} (kinds=), and otherwise with "
                f"--kind {shlex.quote(source + '=time')}.",
            )
        return np.asarray(after_skip)

    def _join_by_position(self) -> Array:
        evidence = self._evidence
        joined = self._may_join
        links = joined.sum() + evidence.links_within_segments
        if (joined & self._chain_breaks).sum() > max(7, links / 2):
            self._warn_of_chain(joined, "The rows are read as having no time order.")
            self._ordered = False
            return np.zeros_like(joined)

        if not evidence.has_ids:
            cut = self._chain_breaks
        elif evidence.id_scope == "global":
            cut = np.zeros_like(joined)
        else:
            cut = self._chain_breaks & (self._crosses_files | ~self._adjacent)
        self._warn_of_chain(joined & ~cut, _OBS_IS_USED)
        self._warn_of_chain(joined & cut & ~self._crosses_files, "A new episode starts there.")
        # A skipped record may have held steps of this episode, or its end.
        is_proven = self._before["has_next"] & ~self._chain_breaks
        after_skip = self._before["skips"] != self._after["skips"]
        joined = joined & ~cut & (is_proven | ~after_skip)
        unproven = joined & self._crosses_files & ~self._before["has_next"]
        if evidence.id_scope == "auto" and unproven.any():
            joined &= ~self._cut_between_files(unproven)
        return np.asarray(joined)

    def _cut_between_files(self, unproven: Array) -> Array:
        """Where an unfinished episode seems to go on in another file, and nothing proves it."""
        evidence = self._evidence
        segments = evidence.segments
        none = np.zeros_like(unproven)
        has_ends = bool((segments["ended"] | segments["starts"] | segments["is_final"]).any())
        if not evidence.has_ids:
            outcome = "one episode goes on" if has_ends else "a new episode starts"
            other_scope = "per_file" if has_ends else "global"
            self._warn(
                unproven,
                f"with no episode ids, it is taken that {outcome} in this file. If not, use "
                f"--episode-ids {other_scope} (episode_ids=).",
            )
            return none if has_ends else unproven

        comes_back = self._same_trajectory & self._crosses_files & ~self._after["is_final"]
        ids_restart = bool((comes_back & ~self._may_join).any())
        if ids_restart:
            unsure = unproven & self._adjacent
        elif len(np.unique(segments["id"])) == 1:
            unsure = none if has_ends else unproven
        elif has_ends and self._takes_turns():
            unsure = none
        else:
            unsure = unproven & ~self._adjacent
        if unsure.any():
            first = evidence.place(self._before[unsure.argmax()])
            second = evidence.place(self._after[unsure.argmax()])
            raise DataError(
                f"The episode at {first} has no end flag, and its id comes back at {second}. That "
                "may be one episode or two. Say which it is with --episode-ids (episode_ids=): "
                "'global' if an id means one episode in all files, or 'per_file' if ids start "
                "again in each file."
            )
        return unproven if ids_restart else none

    def _takes_turns(self) -> bool:
        """Whether some file goes back and forth between episodes, as a vectorised logger does."""
        if self._evidence.segments["takes_turns"].any():
            return True
        trajectory = self._evidence.trajectories(per_file=True)
        return int((np.diff(trajectory) != 0).sum()) > int(trajectory.max())

    def _check_flags(self) -> None:
        """Reports flags that the ids or the index contradict."""
        evidence = self._evidence
        if not evidence.has_ids or not self._ordered:
            return
        goes_on = self._same_trajectory & ~self._after["is_final"] & ~self._before["is_final"]
        if evidence.has_t:
            goes_on &= self._advance == 1 if self._counts_steps else self._advance > 0
            what = "the id and the index go on"
        else:
            goes_on &= ~self._crosses_files & ~self._chain_breaks
            what = "the id goes on"
        ended = self._before["ended"]
        sources = " or ".join(f"'{name}'" for name in evidence.flag_sources) or "its group"
        outcome = (
            f"which wins. If {sources} means something else, rename it with "
            "--column NEW_NAME=SOURCE."
        )
        self._warn(goes_on & ended, f"{what} after an end flag, {outcome}")
        self._warn(goes_on & ~ended & self._after["starts"], f"{what} at a start, {outcome}")

    def _attach_final_rows(self, joined: Array) -> Array:
        """A row with no action joins the episode before it, and must be that episode's last."""
        before, after, evidence = self._before, self._after, self._evidence
        goes_on = self._same_trajectory & ~after["starts"]
        if evidence.has_t:
            goes_on &= self._advance > 0
        attached = goes_on & after["is_final"] & ~before["is_final"] & self._ordered
        if self._counts_steps:
            attached &= self._advance == 1

        in_order = evidence.segments[self._order.indices]
        is_flagged = in_order["ended"] | np.append(False, attached & before["ended"])
        is_inside = np.append(goes_on & ~self._crosses_files, False) & ~is_flagged
        if not (evidence.has_ids or evidence.has_t or in_order["ended"].any()):
            evidence.warn(
                in_order,
                in_order["is_final"] & is_inside,
                "a row with no action is read as an episode's final observation. If it is a fault, "
                "name the episodes with --column episode_id=SOURCE.",
            )
            is_inside[:] = False
        is_alone = ~np.append(False, attached)
        for segment in in_order[in_order["is_final"] & (is_inside | is_alone)]:
            fault = BadRecordError(
                f"{evidence.place(segment)}, column 'action': expected a value, but it is empty "
                "(only an episode's last row may have none)"
            )
            evidence.warnings.append(skip_or_raise(fault, self._options))
        return np.asarray((joined & ~after["is_final"]) | attached)

    def _number(self, joined: Array) -> Links:
        """Episodes are numbered as they appear in the files, or by id if the rows are shuffled."""
        segments = self._evidence.segments
        indices = self._order.indices
        # `group` is an episode's number in the order, and `firsts` are places in the order.
        group = cols.offsets_of(~joined)
        firsts = np.flatnonzero(np.append(True, ~joined))
        lasts = np.append(firsts[1:], len(indices)) - 1
        rows_before = cols.offsets_of(segments["length"][indices])
        groups = np.arange(len(firsts)) if self._order.is_shuffled else np.argsort(indices[firsts])

        episode = np.full(len(segments), -1)
        episode[indices] = np.argsort(groups)[group]
        position = np.zeros(len(segments), np.int64)
        position[indices] = rows_before[:-1] - rows_before[firsts][group]
        lengths = rows_before[lasts + 1] - rows_before[firsts]
        first_segment = indices[firsts][groups]
        return Links(
            episode=episode,
            position=position,
            lengths=lengths[groups],
            first_step=self._first_steps(segments["t"][first_segment]),
            first_segment=first_segment,
            last_segment=indices[lasts][groups],
            ordered=self._ordered,
        )

    def _first_steps(self, t: Array) -> Array:
        if t.min() == 1:
            t = t - 1
        # An index that runs on from one episode to the next says nothing about where they start.
        ends = self._evidence.segments["ended"].sum()
        runs_on = len(t) > 1 and (t == 0).sum() <= 1 and ends > 1
        if not self._counts_steps or t.min() < 0 or runs_on:
            return np.zeros(len(t), np.int64)
        return t.astype(np.int64)
