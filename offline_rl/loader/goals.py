"""`Goal`: the view that gives each sample a goal in hindsight, and the reward for reaching it."""

import dataclasses

import numpy as np

from offline_rl.core.episode_arrays import Context
from offline_rl.core.randomness import below, uniform
from offline_rl.core.specs import Array
from offline_rl.loader.views import Next, Picked, Samples, View, last_observation

# In a long episode, a later goal is this many steps ahead on average, and at most.
_MEAN_AHEAD, _MOST_AHEAD = 100, 1000
# For a critic: the shares of goals within the transition itself, and from any episode.
_NEAR_SHARE, _ELSEWHERE_SHARE = 0.1, 0.65
# Keys for the random numbers. They are large, since augmentations use stage numbers as keys.
_KIND, _AHEAD, _EPISODE, _STEP = range(2**20, 2**20 + 4)


@dataclasses.dataclass(frozen=True)
class Goal(View):
    """Hindsight relabelling: the goal is a later observation of the sample's own episode.

    With a `transition`, some goals come from any episode, so that a critic learns to stitch
    trajectories. If the goal is k steps ahead and within the transition, `reward` is
    gamma^max(k - 1, 0) and `discount` is 0. Otherwise `reward` is 0.
    """

    transition: Next | None = None
    name = "goal"
    is_condition = True

    def pick(self, samples: Samples) -> Picked:
        # A sequence keeps one goal throughout, as it does when acting.
        present = samples.t if samples.t.ndim == 1 else samples.t[:, -1:]
        last = last_observation(samples.entries)
        later = present + _steps_ahead(samples.seeds, last - present)
        if self.transition is None:
            return Picked(samples.entries, np.broadcast_to(later, samples.t.shape), {})

        kind = uniform(samples.seeds, _KIND)
        span = samples.span if samples.t.ndim == 1 else 1
        near = np.minimum(present + below(span + 1, samples.seeds, _AHEAD), last)
        other_entries, other_t = _anywhere(samples)
        is_elsewhere = kind > 1 - _ELSEWHERE_SHARE
        entries = np.where(is_elsewhere, other_entries, samples.entries)
        t = np.where(is_elsewhere, other_t, np.where(kind < _NEAR_SHARE, near, later))

        ahead = t - samples.t
        is_own_episode = entries["start"] == samples.entries["start"]
        is_reached = is_own_episode & (ahead >= 0) & (ahead <= samples.span)
        reward = np.where(is_reached, self.transition.gamma ** np.maximum(ahead - 1, 0), 0)
        discount = np.where(is_reached, 0, self.transition.pick(samples).columns["discount"])
        columns = {"reward": reward.astype(np.float32), "discount": discount.astype(np.float32)}
        return Picked(entries, np.broadcast_to(t, samples.t.shape), columns)

    def context(self, history: int) -> Context:
        return Context(after=_MOST_AHEAD)


def _steps_ahead(seeds: Array, left: Array) -> Array:
    """Draws each goal's distance from a geometric distribution, truncated to 1..`left`."""
    geometric = (-_MEAN_AHEAD * np.log(uniform(seeds, _AHEAD))).astype(np.int64)
    # A geometric number modulo n is a truncated geometric one. Clipping instead would put most
    # of a short episode's goals at its last step.
    return np.asarray(np.minimum(1 + geometric % left.clip(1, _MOST_AHEAD), left))


def _anywhere(samples: Samples) -> tuple[Array, Array]:
    """For each sample, a uniformly drawn entry and a uniformly drawn step of it."""
    entries = samples.all_entries[below(len(samples.all_entries), samples.seeds, _EPISODE)]
    return entries, entries["first"] + below(entries["count"], samples.seeds, _STEP)
