"""`train`: from data to a saved policy."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import nn

from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.checkpoints.folder import CONFIG, RunFolder
from offline_rl.core import user_code
from offline_rl.core.addresses import without_secrets
from offline_rl.core.errors import UserError
from offline_rl.core.signals import TERMINATION_SIGNALS, exit_on_termination
from offline_rl.core.terminal import say
from offline_rl.core.version import VERSION
from offline_rl.data.dataset import Dataset
from offline_rl.data.storage.store import PathLike
from offline_rl.distributed import node_sharing, torchrun
from offline_rl.inference.loading import checkpoint_address, open_checkpoint
from offline_rl.inference.policy import Policy
from offline_rl.inference.provenance import Provenance
from offline_rl.models.config import Model
from offline_rl.training import devices, launching
from offline_rl.training.loop import learn
from offline_rl.training.monitor import Callback, RunMonitor
from offline_rl.training.request import RunRequest
from offline_rl.training.setup import RunSetup, set_up
from offline_rl.training.task import LearnerState
from offline_rl.training.warm_start import WarmStart


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run. `metrics` has the latest value of each, and `policy` is the final one.

    `data` has the counts of what was read: `episodes`, `steps` and `reward_sum`.
    """

    path: str
    steps: int
    metrics: dict[str, float]
    data: dict[str, float]
    policy: Policy

    def __repr__(self) -> str:
        counts = f"steps={self.steps}, metrics={self.metrics}, data={self.data}"
        return f"Result(path={without_secrets(self.path)!r}, {counts})"


class _SavedRun(NamedTuple):
    """What a run's folder holds to go on from. One that died early has only a configuration."""

    config: dict[str, Any] | None = None
    checkpoint: Checkpoint | None = None
    # Another run's checkpoint to take weights from, if this run has none yet.
    warm_start: Checkpoint | None = None
    # The folder of the checkpoint that the run began from, which repeating it needs.
    warm_start_path: str | None = None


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
        warm_start: A run or checkpoint whose policy to start from, as far as it fits.
        code: Python files that define your own classes, for a resumed run.
        callback: Gets each record of metrics. Returning True stops the run.
        settings: `steps`, `max_seconds`, `stop_return`, `env`, `seed`, `num_learners`,
            `memory_budget` and the others that docs/training.md lists.
    """
    user_code.load_all(code)
    folder = RunFolder(out)
    with exit_on_termination(), contextlib.ExitStack() as stack:
        # Under torchrun every rank runs this function, and the first writes the folder.
        group = None
        if torchrun.is_active():
            group = stack.enter_context(torchrun.joined(settings.get("device") != "cpu"))
        is_first = group is None or group.rank == 0

        def open_folder() -> _SavedRun:
            stack.enter_context(folder.owned())
            return _open_folder(folder, resume, warm_start, has_data=data is not None)

        # Other nodes may not see the folder.
        saved = group.from_first(open_folder) if group else open_folder()
        request = RunRequest.of(algorithm, data, connectors, model, settings, saved.config)
        if group:
            devices.refuse_index(request.settings.device)
            devices.local_device(request.settings.device)

        def tell(message: str) -> None:
            if progress and is_first:
                say(message, essential=False)

        resources = None if group else launching.resources_for(request.settings, tell)

        def prepare() -> RunSetup:
            room = launching.room_for(request.settings, group, resources)
            warm = WarmStart(saved.warm_start) if saved.warm_start else None
            setup = set_up(request, saved.checkpoint, warm, room, progress and is_first)
            if saved.warm_start_path:
                setup.description["warm_start"] = without_secrets(saved.warm_start_path)
            tell(setup.summary)
            setup.load_data()
            return setup

        setup = node_sharing.once_per_node(prepare, group) if group else prepare()
        if group and not is_first:
            with _signals_ignored():
                state = learn(setup.task, setup.arrays, group, lambda report: False)
            return _result(folder, setup, state, metrics={})

        setup.description["versions"] = _versions()
        folder.write_json(CONFIG, setup.description)
        monitor = RunMonitor(setup, request.settings, folder, callback, progress)
        with monitor.watching():
            if monitor.state.step >= request.settings.last_step:
                tell(
                    f"The run has already made {monitor.state.step} updates. To extend it, raise "
                    "--steps (steps=)."
                )
            elif group:
                learn(setup.task, setup.arrays, group, monitor)
            elif resources:
                launching.run_on_ray(setup, monitor, resources, tell)
            else:
                launching.run_here(setup, monitor)
            monitor.finish()
        interrupted = "Interrupted. " if monitor.signal else ""
        if monitor.state.step:
            tell(f"{interrupted}Step {monitor.state.step} is saved in {folder.name}")
    if monitor.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if monitor.signal:
        raise SystemExit(128 + monitor.signal)
    return _result(folder, setup, monitor.state, monitor.metrics)


def _open_folder(
    folder: RunFolder, resume: bool, warm_start: PathLike | None, has_data: bool
) -> _SavedRun:
    saved = _saved_run(folder, resume, has_data)
    if saved.checkpoint or warm_start is None:
        config = saved.config or {}
        return saved._replace(warm_start_path=config.get("warm_start"))
    checkpoint = open_checkpoint(warm_start, ("policy", "learner"))
    return saved._replace(
        warm_start=checkpoint, warm_start_path=checkpoint_address(warm_start, checkpoint)
    )


def _saved_run(folder: RunFolder, resume: bool, has_data: bool) -> _SavedRun:
    """Refuses a folder that holds something else than what the user expects there."""
    if not resume:
        if not folder.is_empty() and not _holds_failed_start(folder):
            raise UserError(
                f"{folder.name} is not empty. Go on with its run with --resume (resume=True), or "
                "choose another --out."
            )
        return _SavedRun()
    checkpoint = folder.latest()
    config = checkpoint.manifest if checkpoint else folder.read_config()
    # With data and an empty folder, the same command starts a run and later goes on with it.
    if config is None and not (has_data and folder.is_empty()):
        raise UserError(f"{folder.name} holds no run to resume. Check the path.")
    return _SavedRun(config, checkpoint)


def _holds_failed_start(folder: RunFolder) -> bool:
    """Whether the folder holds a run that never reached a checkpoint, which may be replaced."""
    config = folder.read_json(CONFIG, Any)
    versions = config.get("versions") if isinstance(config, dict) else None
    is_ours = isinstance(versions, dict) and "offline-rl" in versions
    return is_ours and not folder.storage.exists(f"{folder.path}/checkpoints")


def _result(
    folder: RunFolder, setup: RunSetup, state: LearnerState, metrics: dict[str, float]
) -> Result:
    data = setup.description["data"]
    counts = {name: data[name] for name in ("episodes", "steps", "reward_sum")}
    policy = setup.policy(state)
    policy._provenance = Provenance(data, setup.trained_on, folder.address, state.step)
    return Result(folder.address, state.step, metrics, counts, policy)


@contextlib.contextmanager
def _signals_ignored() -> Iterator[None]:
    """Leaves signals to the first learner, which stops all the others after a checkpoint."""
    numbers = (signal.SIGINT, *TERMINATION_SIGNALS)
    previous = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _versions() -> dict[str, str]:
    versions = {"offline-rl": VERSION, "python": platform.python_version()}
    for name in ("torch", "numpy", "pyarrow", "ray", "gymnasium", "ale-py"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
