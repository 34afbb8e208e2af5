"""`Goal`: the view that gives each sample a goal in hindsight, and the reward for reaching it."""

import dataclasses

import numpy as np

from offline_rl.core.episode_arrays import Context
from offline_rl.core.randomness import below, uniform
from offline_rl.core.specs import Array
from offline_rl.loader.views import Next, Picked, Samples, View, last_observation

# In a long episode, an earlier or later goal is this many steps away on average, and at most.
_MEAN_AWAY, _MOST_AWAY = 100, 1000
# For a critic: the shares of goals within the transition, earlier in the episode, and from any
# episode. The rest are later.
_SHARES = (0.1, 0.2, 0.45)
# Keys for the random numbers. They are large, since augmentations use stage numbers as keys.
_KIND, _AHEAD, _EPISODE, _STEP = range(2**20, 2**20 + 4)


@dataclasses.dataclass(frozen=True)
class Goal(View):
    """Hindsight relabelling: the goal is a later observation of the sample's own episode.

    With a `transition`, some goals come from any episode, so that a critic learns to stitch
    trajectories. Others are earlier observations, since it would otherwise see a nearby goal only
    with the actions that lead there. If the goal is k steps ahead and within the transition,
    `reward` is gamma^max(k - 1, 0) and `discount` is 0. Otherwise `reward` is 0.
    """

    transition: Next | None = None
    name = "goal"
    is_condition = True

    def pick(self, samples: Samples) -> Picked:
        # A sequence keeps one goal throughout, as it does when acting.
        present = samples.t if samples.t.ndim == 1 else samples.t[:, -1:]
        last = last_observation(samples.entries)
        later = present + _steps_away(samples.seeds, last - present)
        if self.transition is None:
            return Picked(samples.entries, np.broadcast_to(later, samples.t.shape), {})

        span = samples.span if samples.t.ndim == 1 else 1
        near = np.minimum(present + below(span + 1, samples.seeds, _AHEAD), last)
        earlier = np.minimum(present - _steps_away(samples.seeds, present), last)
        other_entries, other_t = _anywhere(samples)
        kind = np.digitize(uniform(samples.seeds, _KIND), np.cumsum(_SHARES))
        t = np.choose(kind, [near, earlier, other_t, later])
        entries = np.where(kind == 2, other_entries, samples.entries)

        ahead = t - samples.t
        is_own_episode = entries["start"] == samples.entries["start"]
        is_reached = is_own_episode & (ahead >= 0) & (ahead <= samples.span)
        reward = np.where(is_reached, self.transition.gamma ** np.maximum(ahead - 1, 0), 0)
        discount = np.where(is_reached, 0, self.transition.pick(samples).columns["discount"])
        columns = {"reward": reward.astype(np.float32), "discount": discount.astype(np.float32)}
        return Picked(entries, np.broadcast_to(t, samples.t.shape), columns)

    def context(self, history: int) -> Context:
        return Context(before=_MOST_AWAY if self.transition else 0, after=_MOST_AWAY)


def _steps_away(seeds: Array, left: Array) -> Array:
    """Draws each goal's distance from a geometric distribution, truncated to 1..`left`."""
    geometric = (-_MEAN_AWAY * np.log(uniform(seeds, _AHEAD))).astype(np.int64)
    # A geometric number modulo n is a truncated geometric one. Clipping instead would put most
    # of a short episode's goals at its last step.
    return np.asarray(np.minimum(1 + geometric % left.clip(1, _MOST_AWAY), left))


def _anywhere(samples: Samples) -> tuple[Array, Array]:
    """For each sample, a uniformly drawn entry and a uniformly drawn step of it."""
    entries = samples.all_entries[below(len(samples.all_entries), samples.seeds, _EPISODE)]
    return entries, entries["first"] + below(entries["count"], samples.seeds, _STEP)
