"""The training loop. Every learner runs it, whoever started them."""

import dataclasses
import functools
import time

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.distributed.group import LearnerGroup
from offline_rl.training import devices
from offline_rl.training.learner import Learner
from offline_rl.training.online_batches import OnlineBatches
from offline_rl.training.task import LearnerReport, LearnerState, LearnerTask, Listener, PlayRequest

# Several learners have to agree on stopping, so they report only about this often.
_REPORT_EVERY_SECONDS, _MOST_STEPS_UNREPORTED = 0.25, 10


def learn(task: LearnerTask, group: LearnerGroup, listener: Listener) -> LearnerState:
    """Trains, and gives the last state. The first learner's `listener` says when to stop."""
    settings = task.settings
    learner = Learner(task, group)
    play = functools.partial(_ask_for_play, learner, group, listener)
    loader = OnlineBatches(task, group, play) if task.length.rounds else task.loader(group)
    # One node may take far longer than another to fetch its shards.
    group.wait_for_all()
    timer = _Timer()
    state = task.start
    next_report = 0
    described = None

    def report(with_metrics: bool, with_state: bool) -> bool:
        """Reports to the listener, and says whether to stop."""
        nonlocal state, next_report, described
        metrics = timer.take_metrics(learner) if with_metrics else None
        about = learner.describe()
        news = LearnerReport(learner.step, metrics, about=None if about == described else about)
        described = about
        if with_state:
            state = LearnerState(learner.step, learner.snapshot(), loader.cursor)
            news = dataclasses.replace(news, state=state, networks=learner.acting_networks)
        # Rank 0 decides. The others give zeros, so the maximum broadcasts its decision.
        decision = [0, 0]
        if group.rank == 0:
            interval = int(_REPORT_EVERY_SECONDS / max(timer.last_step, 1e-6))
            decision = [listener(news), min(interval, _MOST_STEPS_UNREPORTED)]
        stops, interval = group.largest(decision)
        next_report = learner.step + interval
        return bool(stops)

    def is_due(every: int | None) -> bool:
        return every is not None and learner.step % every == 0

    with devices.true_fp32, learner.sped_up():
        while learner.step < task.length.last_step:
            began = time.perf_counter()
            with learner.seeded():
                batch = next(loader)
                timer.waiting += time.perf_counter() - began
                learner.update(batch)
            timer.last_step = time.perf_counter() - began
            timer.busy += timer.last_step
            timer.samples += task.algorithm.batch_size

            is_regular = is_due(settings.checkpoint_every) or is_due(settings.eval_every)
            saves = is_regular or task.length.saves_at(learner.step)
            logs = saves or is_due(settings.log_every)
            reports = logs or not group.connected or learner.step >= next_report
            if reports and report(logs, saves):
                if not saves:
                    report(with_metrics=True, with_state=True)
                break
    return state


def _ask_for_play(
    learner: Learner, group: LearnerGroup, listener: Listener, round: int
) -> EpisodeArrays | None:
    def ask() -> EpisodeArrays | None:
        state = LearnerState(learner.step, learner.snapshot())
        played: EpisodeArrays | None = listener(PlayRequest(round, state, learner.acting_networks))
        return played

    return group.from_first(ask)


@dataclasses.dataclass
class _Timer:
    """Samples and seconds since metrics were last taken. `busy` includes `waiting` for data."""

    samples: int = 0
    busy: float = 0.0
    waiting: float = 0.0
    last_step: float = 0.0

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
