"""Transitions that store a stack of frames, as one-step episodes with a history."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.core import column_names, images
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.blocks import HAS_NEXT


def fragments(steps: Columns) -> Episodes:
    """One-step fragments, from steps whose observations are stacks of frames, oldest first."""
    count, depth = len(steps["obs"]), steps["obs"].type.list_size
    frames = stored = steps["obs"].flatten()
    has_next = steps.get(HAS_NEXT, np.zeros(count, bool))
    if has_next.any():
        following = steps["next_obs"].flatten()
        rows = np.arange(count * depth).reshape(count, depth)
        # Only the newest frame of the next stack is kept, so the others must be ones that we have.
        shifted = pc.equal(frames.take(rows[:, 1:].ravel()), following.take(rows[:, :-1].ravel()))
        has_next = has_next & np.asarray(shifted).reshape(count, depth - 1).all(axis=1)
        rows = np.column_stack([rows, rows[:, -1] + len(frames)])
        kept = np.column_stack([np.ones((count, depth), bool), has_next])
        stored = pa.concat_arrays([frames, following]).take(rows[kept])
    left_out = ("obs", "next_obs", HAS_NEXT, "terminated", "truncated", "episode_id")
    columns = {name: column for name, column in steps.items() if name not in left_out}
    return Episodes(
        {"obs": stored, **columns},
        lengths=np.ones(count, np.int64),
        ids=steps["episode_id" if "episode_id" in steps else column_names.ROW],
        # Blank frames that lead a stack are padding from before the episode's start.
        first_step=depth - 1 - _blank(frames).reshape(count, depth)[:, :-1].cumprod(1).sum(1),
        terminated=steps["terminated"],
        truncated=steps.get("truncated", np.zeros(count, bool)),
        has_final_obs=has_next,
        history=depth - 1,
        ordered=False,
    )


def _blank(frames: pa.Array) -> Array:
    """Which frames are all black. Those compress to almost nothing, so few need a look."""
    blank = np.zeros(len(frames), bool)
    small = np.flatnonzero(pc.binary_length(frames).to_numpy() < 128)
    distinct = frames.take(small).dictionary_encode()
    if len(small):
        black = np.array([not images.decode_one(f).any() for f in distinct.dictionary.to_pylist()])
        blank[small] = black[distinct.indices.to_numpy()]
    return blank
