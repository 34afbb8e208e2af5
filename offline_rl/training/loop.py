"""The training loop. Every learner runs it, whoever started them."""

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
    """The first learner reports to `listener`, which answers whether to stop."""
    settings, learner, state = task.settings, Learner(task, group), task.start
    batches = task.batches(arrays, group)
    busy = waited = 0.0
    logged_step = learner.step

    def report(logs: bool, saves: bool) -> bool:
        nonlocal state, busy, waited, logged_step
        metrics = None
        if logs and learner.step > logged_step:
            began = time.perf_counter()
            metrics = learner.take_metrics()
            busy += time.perf_counter() - began
            samples = (learner.step - logged_step) * task.algorithm.batch_size
            metrics["lr"] = task.algorithm.lr * learner.lr_factor
            metrics |= {"samples_per_s": samples / busy, "data_wait_share": waited / busy}
            busy, waited, logged_step = 0.0, 0.0, learner.step
        if saves:
            state = LearnerState(learner.step, learner.snapshot(), group.gather(cursor))
        return group.any(
            group.rank == 0
            and listener(LearnerReport(learner.step, metrics, state if saves else None))
        )

    def due(every: int | None) -> bool:
        return every is not None and learner.step % every == 0

    while learner.step < settings.last_step:
        began = time.perf_counter()
        batch, cursor = next(batches)
        waited += time.perf_counter() - began
        learner.update(batch)
        busy += time.perf_counter() - began

        saves = (
            learner.step == settings.last_step
            or due(settings.checkpoint_every)
            or due(settings.eval_every)
        )
        logs = saves or due(settings.log_every)
        if (logs or not group.connected or due(_ASK_EVERY)) and report(logs, saves):
            if not saves:
                report(logs=True, saves=True)
            break
    return state
