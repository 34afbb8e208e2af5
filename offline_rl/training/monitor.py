"""Hears the learners' reports, in the user's own process: logs, saves, evaluates, says stop."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.core.errors import TrainingError
from offline_rl.inference.loading import BEST
from offline_rl.inference.policy import Policy
from offline_rl.inference.policy_spec import stats_to_tensors
from offline_rl.training.logs import Logs, Record
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerReport, LearnerState
from offline_rl.training.validation import Evaluator, validate

Callback = Callable[[Record], object]
_PLOT_SECONDS = 120
_SHOWN = {
    "loss": ".3g",
    "val_accuracy": ".3f",
    "val_mse": ".3g",
    "return_mean": ".1f",
    "samples_per_s": ",.0f",
    "data_wait_share": ".0%",
}


def policy_of(plan: RunSetup, state: LearnerState) -> Policy:
    return plan.policy_spec.policy(
        state.tensors | stats_to_tensors(plan.task.batch_plan.chain.stats)
    )


class RunMonitor:
    def __init__(
        self,
        plan: RunSetup,
        settings: Settings,
        folder: RunFolder,
        callback: Callback | None,
        progress: bool,
    ) -> None:
        self._plan, self._settings, self._folder, self._callback = plan, settings, folder, callback
        self.state = plan.task.start
        self.signal: int | None = None
        self._logs, self._evaluator = Logs(folder), Evaluator(settings)
        self._began: float | None = None
        self._plotted, self._stop = time.monotonic(), False
        self._progress = progress
        total = None if math.isinf(settings.last_step) else settings.last_step
        self._bar = tqdm(
            total=total, initial=self.state.step, unit="update", disable=None if progress else True
        )
        self.rewind()

    @property
    def metrics(self) -> Record:
        """The latest value of each."""
        ordered = sorted(self._logs.records, key=lambda record: record["step"])
        return {name: value for record in ordered for name, value in record.items()}

    def rewind(self) -> None:
        self._logs.rewind(self.state.step)
        self._earlier_seconds, self._began = self.metrics.get("seconds", 0.0), None

    def __call__(self, report: LearnerReport) -> bool:
        self._began = self._began or time.monotonic()
        seconds = time.monotonic() - self._began
        self._bar.update(report.step - self._bar.n)
        self._folder.renew()
        record = dict(report.metrics or {})
        self._require_finite(report)
        if report.state is not None and self._plan.held_out is not None:
            policy = policy_of(self._plan, report.state)
            record |= validate(policy, self._plan.held_out, self._plan.task.batch_plan)
        if record:
            finite = {name: value for name, value in record.items() if math.isfinite(value)}
            self._log({"step": report.step, "seconds": self._earlier_seconds + seconds, **finite})
        if report.state is not None:
            self._save(report.state)
            every = self._settings.evaluates_every
            if every and report.step % every == 0 and not self.signal:
                self._evaluator.start(report.step, policy_of(self._plan, report.state))
        if self._collect() or report.state is not None:
            self._tidy(plot=time.monotonic() > self._plotted + _PLOT_SECONDS)
        return (
            self._stop
            or self.signal is not None
            or seconds > (self._settings.max_seconds or math.inf)
        )

    def finish(self) -> None:
        self._collect(wait=not self.signal)
        evaluated = any(
            r["step"] == self.state.step and "return_mean" in r for r in self._logs.records
        )
        if self._settings.env is not None and not evaluated and not self.signal:
            self._evaluator.start(self.state.step, policy_of(self._plan, self.state))
            self._collect(wait=True)
        self._tidy(plot=True)

    @contextlib.contextmanager
    def on_duty(self) -> Iterator[None]:
        """The first Ctrl-C or SIGTERM asks for a checkpoint. The second acts as it always does."""

        def note(number: int, frame: Any) -> None:
            self.signal = number
            signal.signal(number, previous[signal.Signals(number)])

        is_main = threading.current_thread() is threading.main_thread()
        previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            self._bar.close()
            self._evaluator.close()

    def _require_finite(self, report: LearnerReport) -> None:
        tensors = report.state.tensors.values() if report.state else ()
        if math.isfinite((report.metrics or {}).get("loss", 0)) and all(
            t.isfinite().all() for t in tensors
        ):
            return
        kept = (
            f"The checkpoint at step {self.state.step} is good"
            if self.state.step
            else "No checkpoint was saved yet"
        )
        raise TrainingError(
            f"The loss stopped being finite by step {report.step}. {kept}. Lower --lr, set "
            "--grad-clip, or check the scale of the observations and rewards."
        )

    def _log(self, record: Record) -> None:
        self._logs.add(record)
        if self._progress:
            latest = {
                name: value for each in self._logs.records[-50:] for name, value in each.items()
            }
            shown = ", ".join(
                f"{n} {latest[n]:{schema}}" for n, schema in _SHOWN.items() if n in latest
            )
            self._bar.set_postfix_str(shown, refresh=False)
            # Where there is no terminal for a bar, a line now and then stands in for it.
            if self._bar.disable and (
                record["step"] % self._settings.checkpoint_every == 0 or "return_mean" in record
            ):
                tell(f"step {record['step']}: {shown}")
        if self._callback is not None and self._callback(dict(record)) is True:
            self._stop = True

    def _save(self, state: LearnerState) -> None:
        policy = {
            name: t for name, t in state.tensors.items() if name.startswith("networks.policy.")
        }
        learner = {name: tensor for name, tensor in state.tensors.items() if name not in policy}
        policy |= stats_to_tensors(self._plan.task.batch_plan.chain.stats)
        manifest = {"step": state.step, "cursors": state.cursors, **self._plan.description}
        self._folder.save(Checkpoint(manifest, {"policy": policy, "learner": learner}))
        self.state = state

    def _collect(self, wait: bool = False) -> bool:
        records = list(self._evaluator.finished(wait)) if self._evaluator.pending else []
        for record in records:
            self._log(record)
            target = self._settings.stop_return
            self._stop |= target is not None and record["return_mean"] >= target
        return bool(records)

    def _tidy(self, plot: bool) -> None:
        saved, records = set(self._folder.steps()), self._logs.records
        metric, sign = (
            ("return_mean", 1) if any("return_mean" in r for r in records) else ("val_nll", -1)
        )
        scored = [
            (sign * r[metric], r["step"]) for r in records if metric in r and r["step"] in saved
        ]
        best = [int(max(scored)[1])] if scored else []
        if scored:
            self._folder.write_json(BEST, {"step": best[0], metric: sign * max(scored)[0]})
        self._folder.prune(self.state.step, self._settings.keep, [*best, *self._evaluator.pending])
        self._logs.publish(plot)
        self._plotted = time.monotonic() if plot else self._plotted


def tell(message: str) -> None:
    tqdm.write(message)
