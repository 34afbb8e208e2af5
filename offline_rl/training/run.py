"""`train`: from data to a saved policy."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import signal
from collections.abc import Sequence
from typing import Any

from torch import nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.folder import RunFolder
from offline_rl.core import user_code
from offline_rl.core.errors import UserError
from offline_rl.core.version import VERSION
from offline_rl.data.dataset import Dataset
from offline_rl.data.storage.files import PathLike
from offline_rl.distributed import torchrun
from offline_rl.inference.loading import open_checkpoint
from offline_rl.inference.policy import Policy
from offline_rl.models.config import Model
from offline_rl.training import launching, resuming, setup
from offline_rl.training.loop import learn
from offline_rl.training.monitor import Callback, RunMonitor, policy_of, tell
from offline_rl.training.request import RunRequest
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerState

CONFIG = "config.json"


@dataclasses.dataclass(frozen=True)
class Result:
    """`metrics` has the latest value of each metric, and `policy` is the final one.

    `data` has the counts of what was read: `episodes`, `steps` and `reward_sum`.
    """

    path: str
    steps: int
    metrics: dict[str, float]
    data: dict[str, float]
    policy: Policy = dataclasses.field(repr=False)


def _result(
    folder: RunFolder, plan: RunSetup, state: LearnerState, metrics: dict[str, float]
) -> Result:
    counts = {name: plan.description["data"][name] for name in ("episodes", "steps", "reward_sum")}
    return Result(folder.name, state.step, metrics, counts, policy_of(plan, state))


def train(
    algorithm: Algorithm | None = None,
    data: Dataset | None = None,
    *,
    out: PathLike,
    connectors: Sequence[Any] | None = None,
    model: Model | str | nn.Module | None = None,
    resume: bool = False,
    warm_start: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
    callback: Callback | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Trains a policy, and saves the run in the folder or URI `out`.

    Args:
        connectors: The chain. The default is the usual one for the data.
        model: A `Model`; `auto`, `mlp`, `cnn`, `lstm` or `gru`; or your own encoder.
        resume: Goes on with the run in `out`. What is not given again is taken from there.
        warm_start: A run or checkpoint whose weights to start from, where they fit.
        code: Python files that define your own classes, for a resumed run.
        callback: Gets each record of metrics. Returning True stops the run.
        settings: `steps`, `max_seconds`, `stop_return`, `env`, `seed`, `num_learners`,
            `memory_budget` and the others that docs/training.md lists.
    """
    user_code.load_all(code)
    folder = RunFolder(out)
    say = tell if progress else lambda message: None
    with contextlib.ExitStack() as stack:
        group = None
        if torchrun.is_active():
            group = stack.enter_context(torchrun.joined(settings.get("device") != "cpu"))
            say = say if group.rank == 0 else lambda message: None
        if group is None or group.rank == 0:
            stack.enter_context(folder.owned())
        if not resume and not folder.is_empty() and not _holds_failed_start(folder):
            raise UserError(
                f"{folder.name} is not empty. Go on with its run with --resume (resume=True), or "
                "choose another --out."
            )
        checkpoint = folder.latest() if resume else None
        before = checkpoint.manifest if checkpoint else folder.read_json(CONFIG) if resume else None
        if resume and before is None and (data is None or not folder.is_empty()):
            raise UserError(f"{folder.name} holds no run to resume. Check the path.")
        run_request = resuming.request_from(before, algorithm, data, connectors, model, settings)
        request = None if group else launching.request_for(run_request.settings)

        def prepare() -> RunSetup:
            learners = group.world if group else run_request.settings.num_learners
            plan = setup.plan(run_request, checkpoint, learners, shared=bool(group or request))
            if group and plan.memory.mode == "streamed":
                raise UserError(
                    "torchrun needs data that fits in memory. Raise --memory-budget, or use "
                    "--num-learners."
                )
            notes = resuming.resume(plan, checkpoint) if checkpoint else []
            if warm_start is not None and not checkpoint:
                notes = resuming.warm_start(
                    plan, open_checkpoint(warm_start, ("policy", "learner"))
                )
            say("\n".join([plan.summary, *notes]))
            plan.load(run_request.source)
            return plan

        plan = torchrun.once_per_node(prepare, group) if group else prepare()
        if group and group.rank:
            with _signals_left_to_the_first_learner():
                state = learn(plan.task, plan.arrays, group, lambda report: False)
            return _result(folder, plan, state, {})

        folder.write_json(CONFIG, plan.description | {"versions": _versions()})
        monitor = RunMonitor(plan, run_request.settings, folder, callback, progress)
        with monitor.on_duty():
            if plan.task.start.step >= run_request.settings.last_step:
                say(
                    f"The run has already made {plan.task.start.step} updates. To extend it, raise "
                    "--steps (steps=)."
                )
            elif group:
                learn(plan.task, plan.arrays, group, monitor)
            else:
                launching.run(plan, monitor, request, _reads_on_ray(run_request))
            monitor.finish()
        state = monitor.state
        say(f"{'Interrupted. ' * bool(monitor.signal)}Step {state.step} is saved in {folder.name}")
    if monitor.signal:
        raise (
            KeyboardInterrupt
            if monitor.signal == signal.SIGINT
            else SystemExit(128 + monitor.signal)
        )
    return _result(folder, plan, state, monitor.metrics)


def _holds_failed_start(folder: RunFolder) -> bool:
    """A run of ours that never reached a checkpoint has nothing to lose."""
    config = folder.read_json(CONFIG)
    is_ours = isinstance(config, dict) and "offline-rl" in config.get("versions", ())
    return is_ours and not folder.filesystem.exists(f"{folder.path}/checkpoints")


def _reads_on_ray(run_request: RunRequest) -> bool:
    return run_request.source.automatic or not run_request.source.engine.in_process


def _signals_left_to_the_first_learner() -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for number in (signal.SIGINT, signal.SIGTERM):
        stack.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
    return stack


def _versions() -> dict[str, str]:
    versions = {"offline-rl": VERSION, "python": platform.python_version()}
    for name in ("torch", "numpy", "pyarrow", "ray", "gymnasium", "ale-py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
