"""Decides which runs of rows make up each episode, and in what order."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from offline_rl.core import columns as cols
from offline_rl.core.errors import DataError
from offline_rl.core.specs import Array
from offline_rl.data.blocks import ReadWarning

_ADVICE = (
    "Say which it is with --episode-ids (episode_ids=): 'global' if an id means one episode in "
    "all files, or 'per_file' if ids start again in each file."
)


class RepeatedStepsError(Exception):
    """Step indices overlap, and telling why needs an index of every row."""


@dataclasses.dataclass
class Links:
    # For each run. A run that is left out has episode -1.
    episode: Array
    position: Array
    # For each episode.
    lengths: Array
    first_step: Array
    ordered: bool
    notes: list[ReadWarning]


@dataclasses.dataclass
class Linker:
    runs: Array
    # For each piece, such as `a.json, line`.
    labels: Sequence[str]
    mode: str
    has_ids: bool
    has_t: bool
    row_by_row: bool
    notes: list[ReadWarning] = dataclasses.field(default_factory=list)
    ordered: bool = True
    shuffled: bool = False

    def link(self) -> Links:
        key = self._key(per_file=self.mode == "per_file")
        order = np.argsort(key, kind="stable")
        if self.has_t:
            key, order = self._order_by_step(key, order)
        before, after = self.runs[order[:-1]], self.runs[order[1:]]
        same = key[order[:-1]] == key[order[1:]]
        broken = before["has_next"] & (before["next_obs"] != after["first_obs"])
        if self.has_t:
            joined = self._join_by_step(before, after, same, broken)
        else:
            joined = self._join_by_position(before, after, same, broken, np.diff(order) == 1)
        return self._number(order, joined)

    def _key(self, per_file: bool) -> Array:
        """Dense numbers for trajectories, which sort as their ids do."""
        parts = [self.runs[name] for name in ("agent", "id", *(["file"] if per_file else []))]
        order = np.lexsort(parts)
        changes = np.any([part[order][1:] != part[order][:-1] for part in parts], axis=0)
        key = np.empty(len(order), np.int64)
        key[order] = cols.offsets_of(changes)
        return key

    def _place(self, run: np.void) -> str:
        return f"{self.labels[run['piece']]} {run['row']}"

    def _note(self, runs: Array, where: Array, finding: str) -> None:
        if where.any():
            more = f" (and at {where.sum() - 1} more places)" if where.sum() > 1 else ""
            self.notes.append(ReadWarning(f"{self._place(runs[where.argmax()])}{more}: {finding}"))

    def _overlaps(self, key: Array, order: Array) -> Array:
        """Whether each run in `order` starts no later than the one before it ends."""
        t, length = self.runs["t"][order], self.runs["length"][order]
        return np.asarray((np.diff(key[order]) == 0) & (t[1:] <= (t + length - 1)[:-1]))

    def _order_by_step(self, key: Array, in_files: Array) -> tuple[Array, Array]:
        t = self.runs["t"]
        by_step = np.lexsort((t, key))
        if not self._overlaps(key, by_step).any():
            self.shuffled = not np.array_equal(by_step, in_files)
            return key, by_step
        lowest = np.full(key.max() + 1, np.inf)
        np.minimum.at(lowest, key, t)
        # An id is used again, and the rows are in order: each use starts from the first step.
        restarts = in_files[1:][self._overlaps(key, in_files)]
        orderly = (t[restarts] == lowest[key[restarts]]).all() and self.mode != "global"
        if not self.has_ids:
            self._require_one_at_a_time(key, in_files, lowest)
        if not self.has_ids or (orderly and not self._stutters(key, in_files)):
            return key, in_files
        if self.mode == "auto":
            # Ids start again in each file, and the rows are shuffled within the files.
            file_key = self._key(per_file=True)
            by_file = np.lexsort((t, file_key))
            firsts = by_file[np.diff(file_key[by_file], prepend=-1) != 0]
            if (
                not self._overlaps(file_key, by_file).any()
                and (t[firsts] == lowest[key[firsts]]).all()
            ):
                return file_key, by_file
        return key, self._without_repeats(key, by_step)

    def _require_one_at_a_time(self, key: Array, order: Array, lowest: Array) -> None:
        """With no ids, rows that are shuffled or that take turns cannot be joined."""
        before, after = self.runs[order[:-1]], self.runs[order[1:]]
        back = self._overlaps(key, order) & ~before["ended"] & (before["file"] == after["file"])
        back &= after["t"] != lowest[key[order[1:]]]
        if back.sum() > 0.1 * self.runs["length"].sum(dtype=np.int64):
            raise DataError(
                f"{self._place(after[back.argmax()])}: the step index keeps repeating or going "
                "back, and no column says which episode a row is in. Name one with --column "
                "episode_id=SOURCE, or env_id=SOURCE for environments that take turns. If the "
                "column is no step index, rename it with --column NEW_NAME=SOURCE."
            )

    def _stutters(self, key: Array, order: Array) -> bool:
        """Whether a first step is logged twice in a row, which only looks like a restart."""
        before, after = self.runs[order[:-1]], self.runs[order[1:]]
        twice = (
            (before["length"] == 1) & ~before["ended"] & (before["first_obs"] == after["first_obs"])
        )
        return bool((self._overlaps(key, order) & twice & (before["file"] == after["file"])).any())

    def _without_repeats(self, key: Array, by_step: Array) -> Array:
        if not self.row_by_row:
            raise RepeatedStepsError
        repeats = self._overlaps(key, by_step) & (np.diff(self.runs["t"][by_step]) == 0)
        before, after = self.runs[by_step[:-1]], self.runs[by_step[1:]]
        if (differ := repeats & (before["first_step"] != after["first_step"])).any():
            first, second = before[differ.argmax()], after[differ.argmax()]
            raise DataError(
                f"{self._place(first)} and {self._place(second)} are duplicates of step "
                f"{first['t']:g} of one episode id, with different values, and the order of the "
                "rows does not tell their episodes apart. Give each episode its own id, or use "
                "--episode-ids per_file (episode_ids=) if ids start again in each file."
            )
        self._note(after, repeats, "an exact duplicate of an earlier step, which is read once.")
        self.shuffled = True
        return by_step[np.append(True, ~repeats)]

    def _join_by_step(self, before: Array, after: Array, same: Array, broken: Array) -> Array:
        advance = after["t"] - (before["t"] + before["length"] - 1)
        goes_on = same & before["ended"] & (advance == 1) & self.has_ids
        self._note(after, goes_on, "the id and the index go on after an end flag, which wins.")
        joined = same & ~before["ended"] & (advance > 0)
        gap = joined & (advance != 1)
        if gap.sum() > max(2, 0.9 * (joined.sum() + self._links_within_runs)):
            # It hardly ever counts in ones, so it is a clock. Only a regular one shows gaps.
            self.has_t = False
            tick = np.median(advance[joined])
            is_regular = np.isclose(advance[joined], tick, rtol=0.01).mean() > 0.9
            gap = (before["skips"] != after["skips"]) | (is_regular & (advance > 1.5 * tick))
            gap &= joined
        self._note(after, gap, "a gap in the step index. The episode is cut there.")
        self._note_broken(after, joined & ~gap & broken, "The obs column is the one used.")
        return np.asarray(joined & ~gap)

    def _join_by_position(
        self, before: Array, after: Array, same: Array, broken: Array, adjacent: Array
    ) -> Array:
        joined = same & ~before["ended"]
        if (joined & broken).sum() > max(7, (joined.sum() + self._links_within_runs) / 2):
            self._note_broken(after, joined & broken, "The rows are read as having no time order.")
            self.ordered = False
            return np.zeros_like(joined)
        crosses = before["file"] != after["file"]
        if self.mode == "global" and self.has_ids:
            cut = np.zeros_like(joined)
        else:
            cut = broken & (crosses | ~adjacent | (not self.has_ids))
        self._note_broken(after, joined & broken & ~cut, "The obs column is the one used.")
        self._note_broken(after, joined & cut & ~crosses, "A new episode starts there.")
        # A skipped record may have held steps of this episode, or its end.
        cut |= (before["skips"] != after["skips"]) & (broken | ~before["has_next"])
        joined &= ~cut
        unproven = joined & crosses & ~before["has_next"]
        if self.mode == "auto" and unproven.any():
            ids_restart = bool((same & crosses & before["ended"]).any())
            joined &= ~self._cut_between_files(before, after, unproven, adjacent, ids_restart)
        return np.asarray(joined)

    def _cut_between_files(
        self, before: Array, after: Array, unproven: Array, adjacent: Array, ids_restart: bool
    ) -> Array:
        """Where an unfinished episode seems to go on in another file, and nothing proves it."""
        has_ends = bool(self.runs["ended"].any())
        if not self.has_ids:
            reading = "one episode goes on" if has_ends else "a new episode starts"
            advice = f"--episode-ids {'per_file' if has_ends else 'global'} (episode_ids=)"
            self._note(
                after,
                unproven,
                f"with no episode ids, it is taken that {reading} in this file. If not, use "
                f"{advice}.",
            )
            return unproven & (not has_ends)
        if ids_restart:
            unsure = unproven & adjacent
        elif len(np.unique(self.runs["id"])) == 1:
            unsure = unproven & (not has_ends)
        else:
            unsure = unproven & ~adjacent & (not has_ends or not self._interleaved)
        if unsure.any():
            first, second = before[unsure.argmax()], after[unsure.argmax()]
            raise DataError(
                f"The episode at {self._place(first)} has no end flag, and its id comes back at "
                f"{self._place(second)}. That may be one episode or two. {_ADVICE}"
            )
        return unproven & ids_restart

    @property
    def _interleaved(self) -> bool:
        """Whether some file takes turns between episodes, as a vectorised logger does."""
        key = self._key(per_file=True)
        return int((np.diff(key) != 0).sum()) > int(key.max())

    @property
    def _links_within_runs(self) -> int:
        return int(self.runs["length"].sum(dtype=np.int64)) - len(self.runs)

    def _note_broken(self, after: Array, where: Array, outcome: str) -> None:
        self._note(after, where, f"the next_obs of the step before is not this obs. {outcome}")

    def _number(self, order: Array, joined: Array) -> Links:
        """Episodes are numbered as they appear in the files, or by id if the rows are shuffled."""
        starts = np.flatnonzero(np.append(True, ~joined))
        group = cols.offsets_of(~joined)
        offsets = cols.offsets_of(self.runs["length"][order])
        sequence = np.arange(len(starts)) if self.shuffled else np.argsort(order[starts])
        episode, position = np.full(len(self.runs), -1), np.zeros(len(self.runs), np.int64)
        episode[order] = np.argsort(sequence)[group]
        position[order] = offsets[:-1] - offsets[starts][group]
        lengths = np.diff(np.append(offsets[starts], offsets[-1]))
        return Links(
            episode,
            position,
            lengths[sequence],
            self._first_steps(order[starts])[sequence],
            self.ordered,
            self.notes,
        )

    def _first_steps(self, first_runs: Array) -> Array:
        t = self.runs["t"][first_runs]
        t = t - (t.min() == 1)
        # An index that runs on from one episode to the next says nothing about where they start.
        counts_from_start = (
            self.has_t
            and t.min() >= 0
            and (len(t) == 1 or (t == 0).sum() > 1 or not self.runs["ended"].sum() > 1)
        )
        return t.astype(np.int64) if counts_from_start else np.zeros(len(t), np.int64)
