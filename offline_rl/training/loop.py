"""The training loop. Every learner runs it, whoever started them."""

import dataclasses
import time
from collections.abc import Callable

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.distributed.group import LearnerGroup
from offline_rl.training.learner import Learner
from offline_rl.training.task import LearnerReport, LearnerState, LearnerTask

# Several learners have to agree on stopping, so they ask only this often.
_ASK_EVERY = 10


def learn(
    task: LearnerTask,
    arrays: EpisodeArrays | None,
    group: LearnerGroup,
    listener: Callable[[LearnerReport], bool],
) -> LearnerState:
    """Trains, and gives the last state. The first learner's `listener` says when to stop."""
    settings = task.settings
    learner = Learner(task, group)
    loader = task.loader(arrays, group)
    timer = _Timer()
    state = task.start

    def report(with_metrics: bool, with_state: bool) -> bool:
        nonlocal state
        metrics = timer.take_metrics(learner) if with_metrics else None
        if with_state:
            state = LearnerState(learner.step, learner.snapshot(), [loader.cursor])
        news = LearnerReport(learner.step, metrics, state if with_state else None)
        return group.any(group.rank == 0 and listener(news))

    def is_due(every: int | None) -> bool:
        return every is not None and learner.step % every == 0

    while learner.step < settings.last_step:
        began = time.perf_counter()
        batch = next(loader)
        timer.waiting += time.perf_counter() - began
        learner.update(batch)
        timer.busy += time.perf_counter() - began
        timer.samples += task.algorithm.batch_size

        is_last = learner.step == settings.last_step
        saves = is_last or is_due(settings.checkpoint_every) or is_due(settings.eval_every)
        logs = saves or is_due(settings.log_every)
        reports = logs or not group.connected or is_due(_ASK_EVERY)
        if reports and report(logs, saves):
            if not saves:
                report(with_metrics=True, with_state=True)
            break
    return state


@dataclasses.dataclass
class _Timer:
    """Samples and seconds since metrics were last taken. `busy` includes `waiting` for data."""

    samples: int = 0
    busy: float = 0.0
    waiting: float = 0.0

    def take_metrics(self, learner: Learner) -> dict[str, float] | None:
        if not self.samples:
            return None
        # On a GPU the updates may still be running, and this waits for them.
        began = time.perf_counter()
        metrics = learner.take_metrics()
        self.busy += time.perf_counter() - began
        metrics["samples_per_s"] = self.samples / self.busy
        metrics["data_wait_share"] = self.waiting / self.busy
        self.samples, self.busy, self.waiting = 0, 0.0, 0.0
        return metrics
