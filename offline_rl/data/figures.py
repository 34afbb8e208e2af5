"""Summary statistics of each episode, and which episodes are outliers by them."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from offline_rl.core import column_names
from offline_rl.core import columns as cols
from offline_rl.core.columns import Columns
from offline_rl.core.episodes import Episodes
from offline_rl.core.specs import Array
from offline_rl.data.source import Source

# A step is idle if everything changes by less than this share of its usual change.
_IDLE_CHANGE = 0.02
# A sensor that does not change counts as frozen only if it usually does change: in this share of
# all steps or, when it is constant for a whole episode, in this share of all episodes.
_LIVELY = 0.75
_FEWEST_EPISODES = 8
# For each figure that is judged: what to call an episode with a low one and a high one; what is
# added before the logarithm; and the least factor by which it has to differ from the median.
_JUDGED = {
    "length": ("short", "long", 0, 2.0),
    "idle": (None, "idle", 0.05, 3.0),
    "frozen": (None, "frozen sensor", 0.05, 3.0),
    "jerk": (None, "jerky", 1e-3, 2.0),
    "action_scale": ("small actions", "large actions", 1e-3, 1.5),
}
# An outlier's logarithm is this many standard deviations from the median. The standard deviation is
# estimated from the median absolute deviation.
_FAR = 3.5


class _Usual(NamedTuple):
    """Totals over the dataset, which each episode is compared with.

    A channel is one component of a float observation or action, or the whole of any other column.
    """

    episodes: int
    # Those that follow another step of their episode.
    steps: int
    # Each `[channels]`: the sum of the absolute changes from step to step, and the numbers of steps
    # and of episodes in which the channel changes at all.
    change: Array
    changes: Array
    episodes_changed: Array
    # The sum of squares of each component of the continuous actions.
    action_squares: Array

    def plus(self, other: "_Usual") -> "_Usual":
        return _Usual(*(a + b for a, b in zip(self, other, strict=True)))  # type: ignore[operator]


def of_episodes(source: Source) -> Columns:
    """A table with one row an episode. `stands_out` says why it is an outlier, or is empty."""
    request = source.request(frozenset(["obs", "action", "reward"]))
    usual = functools.reduce(_Usual.plus, source.map(_usual, request))
    table = cols.concat_all(list(source.map(functools.partial(_figures, usual), request)))
    return table | {"stands_out": _reasons(table)}


def _changes(block: Episodes, role: str) -> Array:
    """`[steps, channels]`: the absolute change from the step before. A first step has 0."""
    channels = []
    for name in sorted(column_names.under(role, block.specs)):
        column, spec = block.columns[name], block.specs[name]
        rows = block.obs_rows if role == "obs" else np.arange(block.steps)
        if spec.is_float and len(spec.shape) <= 1:
            values = cols.unpacked(column)[rows].reshape(block.steps, -1).astype(np.float64)
            channels.append(
                np.nan_to_num(np.abs(np.diff(values, axis=0, prepend=values[:1])), posinf=0)
            )
        else:
            hashes = cols.fingerprint(column)[rows]
            channels.append((hashes != np.roll(hashes, 1))[:, None])
    changes = np.hstack(channels, dtype=np.float64)
    changes[block.offsets[:-1]] = 0
    return changes


def _amounts(block: Episodes) -> Array:
    """`[steps, components]`: the continuous actions, which may have no components."""
    names = [
        name for name in column_names.under("action", block.specs) if block.specs[name].is_float
    ]
    parts = [block.columns[name].reshape(block.steps, -1) for name in sorted(names)]
    return np.nan_to_num(np.hstack([np.empty((block.steps, 0)), *parts]), posinf=0, neginf=0)


def _usual(block: Episodes) -> _Usual:
    changes = np.hstack([_changes(block, "obs"), _changes(block, "action")])
    squares = np.square(_amounts(block)).sum(0)
    counts = np.add.reduceat(changes > 0, block.offsets[:-1], dtype=np.int64)
    steps = block.steps - len(block)
    return _Usual(len(block), steps, changes.sum(0), counts.sum(0), (counts > 0).sum(0), squares)


def _figures(usual: _Usual, block: Episodes) -> Columns:
    starts = block.offsets[:-1]
    pairs = np.maximum(1, block.lengths - 1)
    of_obs = _changes(block, "obs")
    changes = np.hstack([of_obs, _changes(block, "action")])
    is_later = cols.ranges(np.zeros_like(starts), block.lengths) > 0

    usual_change = usual.change / max(1, usual.steps)
    is_idle = is_later & (changes <= _IDLE_CHANGE * usual_change).all(1)
    # A sensor that rests while everything else does is not frozen.
    is_active = is_later & ~is_idle
    stuck = np.add.reduceat((of_obs == 0) & is_active[:, None], starts, dtype=np.int64)
    never_changes = np.add.reduceat(of_obs, starts) == 0
    sensors = slice(of_obs.shape[1])
    counts = usual.changes[sensors] >= _LIVELY * max(1, usual.steps)
    counts = counts | (
        never_changes & (usual.episodes_changed[sensors] >= _LIVELY * usual.episodes)
    )
    frozen = (stuck * counts).max(1, initial=0)

    amounts = _amounts(block)
    table = {
        "id": block.ids,
        "length": block.lengths,
        "return": block.returns if "reward" in block.columns else np.full(len(block), np.nan),
        "terminated": block.terminated,
        "truncated": block.truncated,
        "idle": np.add.reduceat(is_idle, starts, dtype=np.int64) / pairs,
        "frozen": frozen / pairs,
    }
    if not amounts.size:
        return table | dict.fromkeys(["jerk", "action_scale"], np.full(len(block), np.nan))
    # Each component is divided by its typical size over the dataset.
    sizes = np.sqrt(usual.action_squares / (usual.steps + usual.episodes))
    amounts = amounts / np.where(sizes > 0, sizes, 1)
    moves = np.diff(amounts, axis=0, prepend=amounts[:1]) * is_later[:, None]
    turns = np.diff(moves, axis=0, prepend=moves[:1]) * (is_later & np.roll(is_later, 1))[:, None]

    def size(values: Array) -> Array:
        return np.sqrt(np.add.reduceat(np.square(values).mean(1), starts) / block.lengths)

    return table | {
        "jerk": size(turns) / np.maximum(size(moves), 1e-12),
        "action_scale": size(amounts),
    }


def _reasons(table: Columns) -> Array:
    reasons: list[list[str]] = [[] for _ in table["id"]]
    for number, reason in _outliers(table) if len(reasons) >= _FEWEST_EPISODES else ():
        reasons[number].append(reason)
    return np.array([", ".join(each) for each in reasons], object)


def _outliers(table: Columns) -> Iterator[tuple[int, str]]:
    """Yields each outlier's position and the reason.

    It compares with medians, which a minority of bad episodes cannot move.
    """
    for name, (if_low, if_high, floor, least_factor) in _JUDGED.items():
        logs = np.log(table[name] + floor)
        deviations = logs - np.median(logs)
        limit = max(_FAR * 1.48 * np.median(np.abs(deviations)), np.log(least_factor))
        for reason, is_far in {if_low: deviations < -limit, if_high: deviations > limit}.items():
            if reason is not None:
                yield from ((int(number), reason) for number in np.flatnonzero(is_far))
