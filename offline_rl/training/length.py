"""`RunLength`: how many updates a run makes, where the user leaves that to the data."""

import dataclasses
import math

from offline_rl.algorithms.base import Algorithm
from offline_rl.training.settings import Settings

_UPDATES_A_ROOT_STEP = 30
# Pictures always get the fewest, since an update takes ten times as long.
_FEWEST, _MOST = 5000, 50_000
# A small log is overfitted long before the first regular checkpoint.
_EARLY_CHECKPOINTS = (1, 16, 32, 64, 128, 256, 512)


@dataclasses.dataclass(frozen=True)
class RunLength:
    # Infinite if there is only a time limit.
    last_step: float
    decay_steps: int | None
    # Whether the run goes back to an earlier checkpoint if it ends up overfitted.
    may_go_back: bool

    @staticmethod
    def of(
        settings: Settings,
        algorithm: Algorithm,
        logged_steps: int,
        has_pictures: bool,
        validates: bool,
    ) -> "RunLength":
        if settings.steps:
            return RunLength(settings.steps, algorithm.decay_steps, may_go_back=False)
        if settings.max_seconds:
            return RunLength(math.inf, algorithm.decay_steps, validates)
        updates = usual_updates(logged_steps, has_pictures)
        return RunLength(updates, algorithm.decay_steps or updates, validates)

    def saves_at(self, step: int) -> bool:
        return step == self.last_step or (self.may_go_back and step in _EARLY_CHECKPOINTS)


def usual_updates(logged_steps: int, has_pictures: bool) -> int:
    """A larger log gets more updates, and fewer passes."""
    updates = round(_UPDATES_A_ROOT_STEP * math.sqrt(logged_steps), -3)
    return _FEWEST if has_pictures else int(min(_MOST, max(_FEWEST, updates)))
