"""`RunMonitor`: logs, saves, evaluates and stops a run, from the user's own process."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.checkpoints.folder import BEST, CONFIG, RunFolder
from offline_rl.core.errors import TrainingError, warn
from offline_rl.core.progress import Progress
from offline_rl.core.signals import TERMINATION_SIGNALS
from offline_rl.data.storage.failures import StorageError
from offline_rl.inference.policy import Policy
from offline_rl.training.evaluator import Evaluator
from offline_rl.training.logs import Logs, Record
from offline_rl.training.online_play import OnlinePlay
from offline_rl.training.resuming import state_of
from offline_rl.training.selection import Selection
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerReport, LearnerState, PlayRequest
from offline_rl.training.validation import validate

Callback = Callable[[Record], object]
_PLOT_SECONDS = 120
_SHOWN_METRICS = {
    "loss": ".3g",
    "val_accuracy": ".3f",
    "val_mse": ".3g",
    "return_mean": ".1f",
    "success_rate": ".0%",
    "online_return": ".1f",
    "samples_per_s": ",.0f",
    "data_wait_share": ".0%",
}


class RunMonitor:
    """Called with each of the first learner's reports, it answers whether to stop.

    In a run that goes on online, it also plays the rounds that the learner asks for.
    """

    def __init__(
        self,
        setup: RunSetup,
        settings: Settings,
        folder: RunFolder,
        callback: Callback | None,
        progress: bool,
    ) -> None:
        self._setup = setup
        self._settings = settings
        self._folder = folder
        self._callback = callback
        # The learners' state at the last checkpoint.
        self.state = setup.task.start
        self.trained_on = setup.trained_on
        self.signal: int | None = None
        self._should_stop = False
        self._logs = Logs(folder)
        self._evaluator = Evaluator(settings)
        last_step = setup.task.length.last_step
        total = None if math.isinf(last_step) else int(last_step)
        self._progress = Progress("Training", "update", total, progress, self.state.step)
        self._latest: Record = {}
        # The metrics of the latest online round, which are added to the next record.
        self._played: Record = {}
        self._plotted_at = time.monotonic()
        self.rewind()
        # `max_seconds` counts from here, through any restarts of the learners.
        self._seconds_at_start = self._earlier_seconds

    @property
    def metrics(self) -> Record:
        """The latest value of each metric, up to the last checkpoint."""
        latest: Record = {}
        for record in sorted(self._logs.records, key=lambda record: record["step"]):
            if record["step"] <= self.state.step:
                latest |= record
        return latest

    def rewind(self) -> None:
        """Goes back to the last checkpoint, from which the learners are about to start."""
        self._logs.rewind(self.state.step)
        self._earlier_seconds = self.metrics.get("seconds", 0.0)
        self._began: float | None = None

    def __call__(self, message: LearnerReport | PlayRequest) -> Any:
        if isinstance(message, LearnerReport):
            return self._take_report(message)
        with self._policy(message.state, message.networks) as policy:
            played, record = self._online.round(message.round, policy)
        self._played |= record
        self.trained_on = self._online.trained_on
        return played

    @functools.cached_property
    def _online(self) -> OnlinePlay:
        return OnlinePlay(self._setup, self._settings, self._folder)

    def _take_report(self, report: LearnerReport) -> bool:
        if self._began is None:
            self._began = time.monotonic()
        seconds = self._earlier_seconds + time.monotonic() - self._began
        if report.about:
            self._record_learner(report.about)
        self._progress.advance(report.step - self._progress.done)
        self._require_finite(report)

        # The log comes first, so that a checkpoint has its record. The user's callback comes
        # last, so that a fault in it cannot cost the checkpoint.
        record = self._record_of(report, seconds)
        if record:
            self._logs.add(record)
        if report.state is not None:
            self._save(report.state)
        if record:
            self._announce(record)

        every = self._settings.evaluates_every
        if report.state is not None and every and report.step % every == 0 and not self.signal:
            # Another process needs a copy, since training goes on while it plays.
            networks = None if self._evaluator.is_parallel else report.networks
            with self._policy(report.state, networks) as policy:
                self._evaluator.start(report.step, policy)
        has_new_returns = self._collect_returns()
        if has_new_returns or report.state is not None:
            self._update_folder(plot=time.monotonic() > self._plotted_at + _PLOT_SECONDS)

        out_of_time = seconds - self._seconds_at_start > (self._settings.max_seconds or math.inf)
        return self._should_stop or self.signal is not None or out_of_time

    def undo_overfitting(self) -> LearnerState | None:
        """If the run overfitted and may go back, restores its best checkpoint and returns that."""
        if not self._setup.task.length.may_go_back or self.signal:
            return None
        self._collect_returns(wait=True)
        earlier = self._selection().before_overfitting()
        if earlier is None:
            return None
        self.state = state_of(self._folder.go_back_to(earlier.step))
        self._progress.say(f"The run overfitted after step {earlier.step}, so it ends there.")
        return self.state

    def finish(self) -> None:
        """Evaluates the final policy, unless that is done or the run was interrupted."""
        self._collect_returns(wait=not self.signal)
        evaluated = {record["step"] for record in self._logs.records if "return_mean" in record}
        if self._settings.env is not None and self.state.step not in evaluated and not self.signal:
            self._evaluator.start(self.state.step, self._setup.policy(self.state))
            self._collect_returns(wait=True)
        self._update_folder(plot=True)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The first Ctrl-C, SIGTERM or SIGHUP asks for a checkpoint. A second acts as usual."""
        previous: dict[int, Any] = {}

        def note_signal(number: int, frame: Any) -> None:
            self.signal = number
            signal.signal(number, previous[number])

        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, *TERMINATION_SIGNALS):
                is_nohup = number.name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN
                if not is_nohup:
                    previous[number] = signal.signal(number, note_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous.items():
                signal.signal(signal_number, handler)
            self._progress.close()
            self._evaluator.close()
            self._logs.close()

    def _policy(
        self, state: LearnerState, networks: Mapping[str, Any] | None
    ) -> contextlib.AbstractContextManager[Policy]:
        """A policy that borrows the learner's `networks`. If None, it is built from `state`."""
        if networks is None:
            return contextlib.nullcontext(self._setup.policy(state))
        return self._setup.policy_spec.borrowing(networks, self._setup.task.batch_plan.chain.stats)

    def _record_learner(self, about: dict[str, Any]) -> None:
        """Only the learner knows its device, so this comes after the rest of the summary."""
        self._setup.description["learner"] = about
        self._folder.write_json(CONFIG, self._setup.description)
        fast_paths = ", ".join(about["fast_paths"]) or "none"
        self._progress.say(
            f"Training on {about['device']} in {about['precision']}. Fast paths: {fast_paths}"
        )

    def _require_finite(self, report: LearnerReport) -> None:
        loss = (report.metrics or {}).get("loss", 0)
        tensors = report.state.tensors.values() if report.state else ()
        if math.isfinite(loss) and all(tensor.isfinite().all() for tensor in tensors):
            return
        kept = "No checkpoint was saved yet"
        if self.state.step:
            kept = f"The checkpoint at step {self.state.step} is good"
        raise TrainingError(
            f"The loss stopped being finite by step {report.step}. {kept}. Lower --lr, set "
            "--grad-clip, or check the scale of the observations and rewards."
        )

    def _record_of(self, report: LearnerReport, seconds: float) -> Record:
        """The report's metrics, with those of validation. Empty if there are none."""
        metrics = dict(report.metrics or {})
        held_out = self._setup.held_out
        # A signal may leave only seconds for the checkpoint.
        if report.state is not None and held_out is not None and not self.signal:
            with self._policy(report.state, report.networks) as policy:
                networks = report.networks or self._setup.task.networks_at(report.state)
                metrics |= validate(policy, held_out, self._setup.task, networks)
        if not metrics:
            return {}
        metrics |= self._played
        self._played = {}
        finite = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return {"step": report.step, "seconds": seconds, **finite}

    def _announce(self, record: Record) -> None:
        self._latest |= record
        shown = ", ".join(
            f"{name} {self._latest[name]:{number_format}}"
            for name, number_format in _SHOWN_METRICS.items()
            if name in self._latest
        )
        self._progress.note(shown)
        if record["step"] % self._settings.checkpoint_every == 0 or "return_mean" in record:
            self._progress.say(f"step {record['step']}: {shown}")
        if self._callback is not None and self._callback(dict(record)) is True:
            self._should_stop = True

    def _save(self, state: LearnerState) -> None:
        policy = self._setup.policy_tensors(state)
        learner = {name: tensor for name, tensor in state.tensors.items() if name not in policy}
        manifest = {"step": state.step, "cursor": state.cursor, **self._setup.description}
        if self.trained_on:
            manifest["trained_on"] = self.trained_on.to_json()
        self._folder.save(Checkpoint(manifest, {"policy": policy, "learner": learner}))
        self.state = state

    def _collect_returns(self, wait: bool = False) -> bool:
        """Logs the evaluations that have ended, and says whether there were any."""
        records = list(self._evaluator.finished(wait))
        target = self._settings.stop_return
        for record in records:
            self._logs.add(record)
            self._announce(record)
            if not math.isfinite(record["return_mean"]):
                warn(
                    f"The return at step {record['step']} is {record['return_mean']}, so that "
                    "evaluation does not count. Check the environment's rewards."
                )
            elif target is not None and record["return_mean"] >= target:
                self._should_stop = True
        return bool(records)

    def _update_folder(self, plot: bool) -> None:
        """Names the best checkpoint, removes old ones, and publishes the logs."""
        with self._warning_on_storage_errors():
            self._logs.publish(plot)
        if plot:
            self._plotted_at = time.monotonic()
        with self._warning_on_storage_errors():
            selection = self._selection()
            best = selection.best()
            if best is not None:
                self._folder.write_json(BEST, {"step": best.step, best.metric: best.value})
            kept = [each.step for each in (best, selection.least_error()) if each]
            kept += self._evaluator.pending
            self._folder.prune(self.state.step, self._settings.keep, kept)

    def _selection(self) -> Selection:
        improves = self._setup.task.algorithm._improves
        return Selection(self._logs.records, set(self._folder.steps()), improves)

    @contextlib.contextmanager
    def _warning_on_storage_errors(self) -> Iterator[None]:
        """Turns a storage failure into a warning, for uploads that the next checkpoint repeats."""
        try:
            yield
        except (StorageError, TrainingError) as error:
            cause = error if isinstance(error, StorageError) else error.__cause__
            if not isinstance(cause, StorageError):
                raise
            warn(f"{cause} The run goes on, and its checkpoints are not affected.")
