"""Episodes as columns, and the view of a single episode that users get."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from offline_rl.core import column_names, images
from offline_rl.core import columns as cols
from offline_rl.core.columns import Column, Columns
from offline_rl.core.errors import BadRowError, DataError, MalformedError, UserError, abridged
from offline_rl.core.specs import Array, Spec
from offline_rl.core.terminal import printable
from offline_rl.core.video_frames import VideoFrames

PER_EPISODE = ("lengths", "ids", "first_step", "terminated", "truncated", "has_final_obs")
# The columns that are fields of an `Episode`, and not its extras.
_OWN_FIELDS = ("obs", "action", "reward")
_EXTRAS_SHOWN = 6
_DECODE_BLOCK_ROWS = 1024
# Of the arrays in `PER_EPISODE`: three integers and three flags.
_BYTES_PER_EPISODE = 27


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Episode:
    """T steps. `obs` has T+1 rows, or T where the final observation is unknown.

    `obs` and `actions` are arrays, or dicts or tuples of them. An episode with neither flag set
    was not logged to its end.
    """

    obs: Any
    actions: Any
    rewards: Array | None = None
    terminated: bool = False
    truncated: bool = False
    id: int | str = 0
    first_step: int = 0
    extras: Mapping[str, Array] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(next(iter(column_names.flatten("action", self.actions).values())))

    def __getitem__(self, steps: slice) -> "Episode":
        """These steps and the next observation. The end flags stay only if the last step does."""
        if not isinstance(steps, slice) or steps.step not in (None, 1):
            raise UserError(
                f"An episode takes a range of steps, as in episode[10:50], but got {steps!r}. For "
                "one step's values, index episode.obs or episode.actions."
            )
        start, stop, _ = steps.indices(len(self))
        stop = max(start, stop)
        is_last = stop == len(self)
        return self.replace(
            obs=_sliced(self.obs, start, stop + 1),
            actions=_sliced(self.actions, start, stop),
            rewards=_sliced(self.rewards, start, stop),
            extras=_sliced(self.extras, start, stop),
            terminated=self.terminated and is_last,
            truncated=self.truncated and is_last,
            first_step=self.first_step + start,
        )

    def replace(self, **changes: Any) -> "Episode":
        """A copy with other values for these fields, as in `replace(rewards=2 * rewards)`."""
        fields = [field.name for field in dataclasses.fields(self)]
        if unknown := changes.keys() - set(fields):
            raise UserError(f"An episode has no {min(unknown)!r}. It has {', '.join(fields)}.")
        return dataclasses.replace(self, **changes)

    def __repr__(self) -> str:
        ending = (
            "terminated" if self.terminated else "truncated" if self.truncated else "unfinished"
        )
        parts = [f"id={self.id!r}", f"{len(self):,} steps", ending]
        if self.rewards is not None:
            parts.append(f"return {np.sum(self.rewards):.5g}")
        named = {"obs": self.obs, "actions": self.actions}
        for name, rows in column_names.flatten("", named).items():
            parts.append(f"{name} {np.asarray(rows).dtype}{list(np.shape(rows))}")
        if self.extras:
            parts.append(f"extras {abridged(list(self.extras), _EXTRAS_SHOWN)}")
        return printable(f"Episode({', '.join(parts)})")


def _sliced(rows: Any, start: int, stop: int) -> Any:
    if isinstance(rows, Mapping):
        return {key: _sliced(part, start, stop) for key, part in rows.items()}
    if isinstance(rows, tuple):
        return tuple(_sliced(part, start, stop) for part in rows)
    return None if rows is None else rows[start:stop]


@dataclasses.dataclass(frozen=True, eq=False)
class Episodes:
    """A block of whole episodes, with the rows of each column concatenated along axis 0.

    Columns under `obs` have `history + length + has_final_obs` rows for each episode, and all
    other columns have `length` rows. Data with no time order is one-step fragments, with `ordered`
    false, whose `history` is the number of earlier frames that each one stores: 3 for Atari
    transitions that bring their own stack of four. Columns whose names start with `@` are internal.

    `baked` names the connectors that a prepared column has already been through.
    """

    columns: Columns
    lengths: Array
    ids: Array
    first_step: Array
    terminated: Array
    truncated: Array
    has_final_obs: Array
    history: int = 0
    ordered: bool = True
    baked: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.lengths)

    @cached_property
    def offsets(self) -> Array:
        return cols.offsets_of(self.lengths)

    @cached_property
    def obs_offsets(self) -> Array:
        return cols.offsets_of(self.lengths + self.has_final_obs + self.history)

    @property
    def steps(self) -> int:
        return int(self.offsets[-1])

    @property
    def nbytes(self) -> int:
        return cols.nbytes(self.columns) + _BYTES_PER_EPISODE * len(self)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        specs = {}
        for name, column in self.columns.items():
            if name.startswith("@"):
                continue
            try:
                specs[name] = cols.spec_of(column)
            except BadRowError as error:
                raise self.error_at(name, error) from error
        return specs

    @property
    def obs_rows(self) -> Array:
        """For each step, the row of the observation that it was taken from."""
        return cols.ranges(self.obs_offsets[:-1] + self.history, self.lengths)

    @property
    def returns(self) -> Array:
        return np.add.reduceat(self.columns["reward"].astype(np.float64), self.offsets[:-1])

    def offsets_for(self, name: str) -> Array:
        return self.obs_offsets if column_names.root(name) == "obs" else self.offsets

    def replace(self, **changes: Any) -> "Episodes":
        return dataclasses.replace(self, **changes)

    def select(self, chosen: Array | slice) -> "Episodes":
        """The episodes at these indices. A slice copies nothing."""

        def rows(offsets: Array) -> Array | slice:
            if isinstance(chosen, slice):
                start, stop, _ = chosen.indices(len(self))
                return slice(offsets[start], offsets[stop])
            return cols.ranges(offsets[:-1][chosen], np.diff(offsets)[chosen])

        obs_rows, step_rows = rows(self.obs_offsets), rows(self.offsets)
        columns = {
            name: cols.take(column, obs_rows if column_names.root(name) == "obs" else step_rows)
            for name, column in self.columns.items()
        }
        return self.replace(
            columns=columns, **{name: getattr(self, name)[chosen] for name in PER_EPISODE}
        )

    def first_steps(self, steps: int) -> "Episodes":
        """A copy of the first episode, cut to this many steps."""
        first = self.select(slice(0, 1))
        short = first.replace(lengths=np.minimum(first.lengths, steps))
        columns = {
            name: cols.take(column, np.arange(short.offsets_for(name)[-1]))
            for name, column in first.columns.items()
        }
        return short.replace(columns=columns)

    def in_blocks(self, rows: int) -> Iterator["Episodes"]:
        """Blocks of whole episodes with about `rows` observations each."""
        block_of_episode = self.obs_offsets[:-1] // max(1, rows)
        starts = np.flatnonzero(np.diff(block_of_episode, prepend=-1))
        for start, stop in itertools.pairwise([*starts, len(self)]):
            yield self.select(slice(start, stop))

    @staticmethod
    def concat(blocks: Sequence["Episodes"]) -> "Episodes":
        fields = {
            name: np.concatenate([getattr(block, name) for block in blocks]) for name in PER_EPISODE
        }
        return blocks[0].replace(columns=cols.concat_all([b.columns for b in blocks]), **fields)

    @staticmethod
    def single(
        columns: Columns, id: int | str, terminated: bool, truncated: bool, first_step: int = 0
    ) -> "Episodes":
        """One episode from its columns, whose lengths are checked."""
        actions = column_names.under("action", columns)
        observations = column_names.under("obs", columns)
        if not actions or not observations:
            raise MalformedError(f"expected observations and actions, but found {sorted(columns)}")
        steps = len(columns[actions[0]])
        has_final_obs = len(columns[observations[0]]) == steps + 1
        for name, column in columns.items():
            expected = steps + 1 if has_final_obs and name in observations else steps
            if len(column) != expected:
                raise MalformedError(
                    f"expected {expected} rows of '{name}', but found {len(column)}"
                )
        return Episodes(
            columns,
            lengths=np.array([steps]),
            ids=np.array([id]),
            first_step=np.array([first_step]),
            terminated=np.array([terminated]),
            truncated=np.array([truncated and not terminated]),
            has_final_obs=np.array([has_final_obs]),
        )

    @staticmethod
    def from_episode(episode: Episode) -> "Episodes":
        named = {"obs": episode.obs, "action": episode.actions, "reward": episode.rewards}
        leaves = column_names.flatten("", {**episode.extras, **named})
        columns = {name: np.asarray(leaf) for name, leaf in leaves.items() if leaf is not None}
        if not len(episode):
            raise UserError("An episode needs at least one step.")
        return Episodes.single(
            columns,
            episode.id,
            bool(episode.terminated),
            bool(episode.truncated),
            episode.first_step,
        )

    def not_finite(self, name: str, fills: bool = False) -> Array:
        """A mask of the rows with NaN or infinity. With `fills`, observations may hold NaN."""
        column = cols.unpacked(self.columns[name])
        if fills and column_names.root(name) == "obs" and column.dtype.kind == "f":
            column = np.where(np.isnan(column), 0, column)
        return cols.not_finite(column)

    def require_finite(self, roots: Sequence[str], fills: bool) -> None:
        for name, column in self.columns.items():
            if column_names.root(name) in roots and isinstance(column, np.ndarray):
                bad = self.not_finite(name, fills)
                if bad.any():
                    raise DataError(
                        f"{self.place(name, int(bad.argmax()))}: '{name}' is not finite. Repair "
                        "it, or use --skip-bad."
                    )

    def place(self, name: str, row: int) -> str:
        """Where a row of a column was read, for messages."""
        offsets = self.offsets_for(name)
        episode = int(np.searchsorted(offsets, row, "right")) - 1
        step = row - offsets[episode]
        if column_names.root(name) == "obs":
            step -= self.history
        within = f"episode {self.ids[episode]}"
        if self.ordered:
            within += f", step {step}"
        if column_names.FILE not in self.columns:
            return within
        row = self.offsets[episode] + np.clip(step, 0, self.lengths[episode] - 1)
        return f"{cols.origin_of(self.columns, row)} ({within})"

    def error_at(self, name: str, error: BadRowError) -> DataError:
        return error.at(self.place(name, error.row), name)

    def decoded(self, name: str) -> Column:
        """A column with its images decoded."""
        column = cols.unpacked(self.columns[name])
        if self.specs[name].encoding != "image":
            return column
        try:
            return images.decode(column, self.specs[name])
        except BadRowError as error:
            raise self.error_at(name, error) from error

    def check_images(self, name: str) -> None:
        """Raises if a PNG, a JPEG or a frame of a video is broken. Other columns pass."""
        column, spec = self.columns[name], self.specs[name]
        if spec.encoding != "image" and not isinstance(column, VideoFrames):
            return
        start = 0
        for rows in cols.in_slices(column):
            try:
                if spec.encoding:
                    images.decode(rows, spec)
            except BadRowError as error:
                raise self.error_at(name, BadRowError(start + error.row, error.problem)) from error
            start += len(rows)

    def without_video(self) -> "Episodes":
        """A copy in which video columns are decoded into arrays."""
        decoded = {n: c.unpack() for n, c in self.columns.items() if isinstance(c, VideoFrames)}
        return self.replace(columns=self.columns | decoded)

    def __iter__(self) -> Iterator[Episode]:
        has_images = any(spec.encoding == "image" for spec in self.specs.values())
        blocks = self.in_blocks(_DECODE_BLOCK_ROWS) if has_images else [self]
        for block in blocks:
            yield from block._each_episode()

    def _each_episode(self) -> Iterator[Episode]:
        # For each column, the rows of each episode in turn.
        rows_of = {name: self._rows_by_episode(name) for name in self.specs}
        extra_names = [name for name in rows_of if column_names.root(name) not in _OWN_FIELDS]
        ids = self.ids.tolist()
        for index in range(len(self)):
            own = {name: next(rows) for name, rows in rows_of.items()}
            yield Episode(
                obs=column_names.nest("obs", own),
                actions=column_names.nest("action", own),
                rewards=own.get("reward"),
                terminated=bool(self.terminated[index]),
                truncated=bool(self.truncated[index]),
                id=ids[index],
                first_step=int(self.first_step[index]),
                extras={name: own[name] for name in extra_names},
            )

    def _rows_by_episode(self, name: str) -> Iterator[Array]:
        """Yields each episode's rows of a column, as copies that the user may keep and change."""
        array = _to_numpy(self.decoded(name))
        is_stacked = self.history and column_names.root(name) == "obs"
        for start, stop in itertools.pairwise(self.offsets_for(name).tolist()):
            rows = array[start:stop]
            if is_stacked:
                rows = np.lib.stride_tricks.sliding_window_view(rows, self.history + 1, axis=0)
            yield rows.copy()


def _to_numpy(column: Column) -> Array:
    return column if isinstance(column, np.ndarray) else column.to_numpy(zero_copy_only=False)
