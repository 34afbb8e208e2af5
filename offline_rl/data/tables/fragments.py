"""Transitions that store a stack of frames, as one-step episodes with a history."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT, IS_FINAL

# These become fields of `Episodes`, or are of no use to it.
_NOT_COLUMNS = (
    "obs", "next_obs", "terminated", "truncated", "episode_id", "episode_start", HAS_NEXT, IS_FINAL,
)  # fmt: skip
# A black PNG takes fewer bytes than this.
_BLANK_BYTES = 128


def fragments(steps: Columns) -> Episodes:
    """One-step fragments, from steps whose observations are stacks of frames, oldest first."""
    count = len(steps["obs"])
    depth = steps["obs"].type.list_size
    frames = steps["obs"].flatten()
    stored = frames
    has_next = steps.get(HAS_NEXT, np.zeros(count, bool))
    if has_next.any():
        stored, has_next = _with_next_frames(frames, steps["next_obs"].flatten(), has_next)
    # Blank frames that lead a stack are padding from before the episode's start.
    is_blank = _blank(frames).reshape(count, depth)
    padding = is_blank[:, :-1].cumprod(axis=1).sum(axis=1)
    columns = {name: column for name, column in steps.items() if name not in _NOT_COLUMNS}
    return Episodes(
        {"obs": stored, **columns},
        lengths=np.ones(count, np.int64),
        ids=steps["episode_id" if "episode_id" in steps else column_names.ROW],
        first_step=depth - 1 - padding,
        terminated=steps["terminated"],
        truncated=steps.get("truncated", np.zeros(count, bool)),
        has_final_obs=has_next,
        history=depth - 1,
        ordered=False,
    )


def _with_next_frames(
    frames: pa.Array, following: pa.Array, has_next: Array
) -> tuple[pa.Array, Array]:
    """The frames to store, and the updated `has_next`, `[steps]`.

    Each stack is followed by the newest frame of its next stack, if that stack is this one moved on
    by one frame. Otherwise the step has no next observation.
    """
    count = len(has_next)
    rows = np.arange(len(frames)).reshape(count, -1)
    same = pc.equal(frames.take(rows[:, 1:].ravel()), following.take(rows[:, :-1].ravel()))
    has_next = has_next & np.asarray(same).reshape(rows[:, 1:].shape).all(axis=1)
    with_newest = np.column_stack([rows, rows[:, -1] + len(frames)])
    kept = np.column_stack([np.ones(rows.shape, bool), has_next])
    return pa.concat_arrays([frames, following]).take(with_newest[kept]), has_next


def _blank(frames: pa.Array) -> Array:
    """Which frames are all black. Those compress to almost nothing, so few need a look."""
    blank = np.zeros(len(frames), bool)
    small = np.flatnonzero(pc.binary_length(frames).to_numpy() < _BLANK_BYTES)
    if len(small):
        distinct = frames.take(small).dictionary_encode()
        black = np.array([not images.decode_one(f).any() for f in distinct.dictionary.to_pylist()])
        blank[small] = black[distinct.indices.to_numpy()]
    return blank
