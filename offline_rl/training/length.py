"""`RunLength`: how many updates a run makes, when it plays, and how its learning rate falls."""

import dataclasses
import math

from offline_rl.algorithms.base import Algorithm
from offline_rl.training.settings import Settings

# The default number of updates is this times the square root of the logged steps.
_UPDATES_A_ROOT_STEP = 30
# Pictures always get the fewest, since an update takes ten times as long.
_FEWEST, _MOST = 5000, 50_000
# A small log is overfitted long before the first regular checkpoint.
_EARLY_CHECKPOINTS = (1, 16, 32, 64, 128, 256, 512)
_FINAL_LR_SHARE, _ONLINE_LR_SHARE = 0.02, 0.3
_ROUND_STEPS = 1000


@dataclasses.dataclass(frozen=True)
class Rounds:
    """The online part of a run. Each round plays with the policy as it is, and then updates it."""

    # The number of offline updates, which come first.
    first_step: int
    # Environment steps, over all rounds.
    steps: int
    updates_each: int
    logged_steps: int

    def __len__(self) -> int:
        return math.ceil(self.steps / _ROUND_STEPS)

    def at(self, step: int) -> int:
        """The round that the update after `step` belongs to. It is negative before the first."""
        return (step - self.first_step) // self.updates_each

    def start_of(self, round: int) -> int:
        return self.first_step + round * self.updates_each

    def played_by(self, round: int) -> int:
        """The total environment steps that should have been played by the end of this round."""
        return min(self.steps, (round + 1) * _ROUND_STEPS)


@dataclasses.dataclass(frozen=True)
class RunLength:
    # Infinite if there is only a time limit.
    last_step: float
    decay_steps: int | None
    # Whether the run goes back to an earlier checkpoint if it ends up overfitted.
    may_go_back: bool
    rounds: Rounds | None = None

    @staticmethod
    def of(
        settings: Settings,
        algorithm: Algorithm,
        logged_steps: int,
        has_pictures: bool,
        validates: bool,
    ) -> "RunLength":
        updates = usual_updates(logged_steps, has_pictures)
        if settings.online_steps:
            offline = updates if settings.steps is None else settings.steps
            updates_each = math.ceil(settings.updates_per_step * _ROUND_STEPS)
            rounds = Rounds(offline, settings.online_steps, updates_each, logged_steps)
            last_step = offline + math.ceil(settings.updates_per_step * settings.online_steps)
            return RunLength(last_step, algorithm.decay_steps or offline, False, rounds)
        if settings.steps:
            return RunLength(settings.steps, algorithm.decay_steps, may_go_back=False)
        if settings.max_seconds:
            return RunLength(math.inf, algorithm.decay_steps, validates)
        return RunLength(updates, algorithm.decay_steps or updates, validates)

    def saves_at(self, step: int) -> bool:
        if self.rounds and step == self.rounds.first_step:
            return True
        return step == self.last_step or (self.may_go_back and step in _EARLY_CHECKPOINTS)

    def lr_share(self, step: int) -> float:
        """The share of the algorithm's learning rate for the update after `step`."""
        if not self.rounds or step < self.rounds.first_step:
            return _cosine(step / self.decay_steps if self.decay_steps else 0)
        # The rate warms up over the first round, since a jump after the decay lowers the return.
        online = step - self.rounds.first_step
        peak = _ONLINE_LR_SHARE * min(1, (online + 1) / self.rounds.updates_each)
        return peak * _cosine(online / (self.last_step - self.rounds.first_step))


def _cosine(progress: float) -> float:
    """From 1 down to `_FINAL_LR_SHARE`, as `progress` goes from 0 to 1."""
    return 1 - (1 - _FINAL_LR_SHARE) * (1 - math.cos(math.pi * min(1, progress))) / 2


def usual_updates(logged_steps: int, has_pictures: bool) -> int:
    """The default number of updates, which grows with the square root of the data's size."""
    updates = round(_UPDATES_A_ROOT_STEP * math.sqrt(logged_steps), -3)
    return _FEWEST if has_pictures else int(min(_MOST, max(_FEWEST, updates)))
