"""`train`: from data to a saved policy."""

import contextlib
import dataclasses
import importlib.metadata
import platform
import signal
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Never

from torch import nn

from offline_rl.algorithms.auto import Auto
from offline_rl.algorithms.base import Algorithm
from offline_rl.checkpoints.folder import CONFIG, ONLINE, RunFolder
from offline_rl.connectors.builtin import embedding
from offline_rl.core import user_code
from offline_rl.core.addresses import without_secrets
from offline_rl.core.errors import UserError
from offline_rl.core.signals import TERMINATION_SIGNALS, exit_on_termination
from offline_rl.core.terminal import say
from offline_rl.core.version import VERSION
from offline_rl.data.dataset import Dataset
from offline_rl.data.storage.store import PathLike
from offline_rl.distributed import node_sharing, torchrun
from offline_rl.distributed.scaling import Scaling
from offline_rl.envs.making import EnvLike
from offline_rl.inference.loading import checkpoint_address, open_checkpoint
from offline_rl.inference.policy import Policy
from offline_rl.inference.provenance import Provenance
from offline_rl.models.config import Model
from offline_rl.training import devices, launching
from offline_rl.training.auto import choosing
from offline_rl.training.loop import learn
from offline_rl.training.monitor import Callback, RunMonitor
from offline_rl.training.request import RunRequest
from offline_rl.training.resuming import Resumed
from offline_rl.training.settings import SETTING_NAMES, UNSET
from offline_rl.training.setup import RunSetup, set_up
from offline_rl.training.start import Start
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


class _Folder(NamedTuple):
    """What a run's folder holds. A run that died early has a configuration and no checkpoint."""

    config: dict[str, Any] | None
    start: Start
    # The checkpoint that the run began from, which repeating it needs.
    warm_start_path: str | None


def train(
    algorithm: Algorithm | None = None,
    data: Dataset | None = None,
    *,
    out: PathLike,
    connectors: Sequence[Any] | None = None,
    model: Model | str | nn.Module | None = None,
    resume: bool = False,
    overwrite: bool = False,
    warm_start: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
    callback: Callback | None = None,
    progress: bool = True,
    steps: int | None = UNSET,
    max_seconds: float | None = UNSET,
    stop_return: float | None = UNSET,
    seed: int = UNSET,
    env: EnvLike | None = UNSET,
    action_scale: str = UNSET,
    action_space: str = UNSET,
    seq_len: int | None = UNSET,
    burn_in: int | None = UNSET,
    chunk: int | None = UNSET,
    play: int | None = UNSET,
    ema: float | None = UNSET,
    goals: bool = UNSET,
    online_steps: int | None = UNSET,
    updates_per_step: float = UNSET,
    holdout: float = UNSET,
    device: str = UNSET,
    precision: str = UNSET,
    fast: bool = UNSET,
    cuda_graphs: bool = UNSET,
    memory_budget: int | str | None = UNSET,
    stream: bool = UNSET,
    reuse: int = UNSET,
    num_learners: int = UNSET,
    scaling: Scaling | None = UNSET,
    lr_scaling: str | None = UNSET,
    log_every: int = UNSET,
    checkpoint_every: int = UNSET,
    keep: int = UNSET,
    eval_every: int | None = UNSET,
    eval_episodes: int = UNSET,
    eval_parallel: bool = UNSET,
    **unknown: Never,
) -> Result:
    """Trains a policy, and saves the run in the folder or URI `out`.

    Args:
        connectors: The chain. The default is the usual one for the data.
        model: A `Model`; `auto`, `mlp`, `cnn`, `lstm` or `gru`; or your own encoder.
        resume: Goes on with the run in `out`. What is not given again is taken from there.
        overwrite: Replaces a run that `out` holds, once the new one is ready to start.
        warm_start: A run or checkpoint whose policy to start from, as far as it fits.
        code: Python files that define your own classes, for a resumed run.
        callback: Gets each record of metrics. Returning True stops the run.
        steps: Updates in total. The default follows the size of the data, and goes back to an
            earlier checkpoint if the run overfits. With `max_seconds` alone there is no limit.
        max_seconds: Stops after training this long.
        stop_return: Stops once an evaluation reaches this return.
        seed: For the initial weights, the batches and evaluation. The default is 0.
        env: An id or a factory. It gives the action space, and is played at the end.
        action_scale: `raw`, or `normalized` if the data's ±1 means the environment's bounds. The
            default, `auto`, stops where the data leaves that open.
        action_space: `discrete` or `continuous` overrules what the actions look like.
        seq_len: For a recurrent model, the steps to train on in each sequence. Up to 32 by default.
        burn_in: Earlier steps that only warm its state up. The default is half of `seq_len`.
        chunk: Trains on this many actions from each step on.
        play: How many of those are played before the policy looks again. The default is all.
        ema: Such as 0.999. The policy that is saved is then a moving average of the trained one.
        goals: Trains a policy that reaches any goal, with `act(obs, goal=)`. It needs no rewards.
        online_steps: After `steps` updates on the log, plays this many steps in `env`, and goes on
            learning from both. The play is saved as a dataset, in the run's folder `online`.
        updates_per_step: Updates for each of those steps. The default is 1.
        holdout: The share of episodes that is held out for validation. The default is 0.05.
        device: `auto`, `cpu`, `cuda` or `cuda:N`.
        precision: `auto`, `fp32` or `bf16`.
        fast: False runs each update in plain PyTorch, with none of the fast paths.
        cuda_graphs: On a GPU, replays a built-in loss as a CUDA graph. It has not run on one yet.
        memory_budget: For the data on one node, such as `2GB`. The default is half of the memory.
        stream: Reads the files in each pass, and keeps nothing on the disk.
        reuse: How often a stream samples each step before it moves on. The default is 1.
        num_learners: Processes that share each batch, on Ray. The default is 1.
        scaling: What each of them asks of the cluster.
        lr_scaling: `sqrt` or `linear` takes the algorithm's `lr` as that for a batch of 256.
        log_every: The default is 100 updates.
        checkpoint_every: The default is 1,000 updates.
        keep: How many checkpoints to keep, beside the best one. The default is 3.
        eval_every: Plays `env` this often. The default is only at the end.
        eval_episodes: The default is 10.
        eval_parallel: Plays in another process, while training goes on.
    """
    arguments = dict(locals())
    settings = {name: arguments[name] for name in SETTING_NAMES if arguments[name] is not UNSET}
    settings |= unknown
    user_code.load_all(code)
    folder = RunFolder(out)
    replaces = overwrite and _holds_run_to_replace(folder, resume)
    if resume and isinstance(algorithm, Auto) and folder.read_config():
        # `Auto` has already chosen, so resume the algorithm that it chose.
        algorithm = None
    if _has_to_choose(algorithm, folder, resume, replaces):
        others = ("connectors", "model", "warm_start", "callback", "progress")
        given = settings | {name: arguments[name] for name in others}
        auto = algorithm if isinstance(algorithm, Auto) else None
        result: Result = choosing.train_best(train, auto, data, folder, given, replaces)
        return result
    with exit_on_termination(), contextlib.ExitStack() as stack:
        # Under torchrun every rank runs this function, and the first writes the folder.
        group = None
        if torchrun.is_active():
            group = stack.enter_context(torchrun.joined(settings.get("device") != "cpu"))
        is_first = group is None or group.rank == 0

        def open_folder() -> _Folder:
            stack.enter_context(folder.owned())
            return _open_folder(folder, resume, replaces, warm_start, has_data=data is not None)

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
            budget = launching.budget_for(request.settings, group, resources)
            setup = set_up(request, saved.start, budget, progress and is_first)
            if saved.warm_start_path:
                setup.description["warm_start"] = without_secrets(saved.warm_start_path)
            tell(setup.summary)
            return setup

        setup = node_sharing.once_per_node(prepare, group) if group else prepare()
        if group and not is_first:
            with _signals_ignored():
                state = learn(setup.task, group, lambda report: False)
                state = group.from_first(lambda: None) or state
            return _result(folder, setup, state, metrics={})

        setup.description["versions"] = _versions()
        if saved.config and "learner" in saved.config:
            # The next update replaces this, if there is one.
            setup.description["learner"] = saved.config["learner"]
        if replaces:
            folder.remove_run()
        folder.write_json(CONFIG, setup.description)
        with folder.writing():
            embedding.save_with_run(setup.policy_spec.connectors, folder.storage, folder.path)
        monitor = RunMonitor(setup, request.settings, folder, callback, progress)
        with monitor.watching():
            if monitor.state.step >= setup.task.length.last_step:
                tell(
                    f"The run has already made {monitor.state.step} updates. To extend it, raise "
                    "--steps (steps=)."
                )
            elif group:
                learn(setup.task, group, monitor)
            elif resources:
                launching.run_on_ray(setup, monitor, resources, tell)
            else:
                launching.run_here(setup, monitor)
            earlier_state = monitor.undo_overfitting()
            if group:
                group.from_first(lambda: earlier_state)
            monitor.finish()
        interrupted = "Interrupted. " if monitor.signal else ""
        if monitor.state.step:
            tell(f"{interrupted}Step {monitor.state.step} is saved in {folder.name}")
    if monitor.signal == signal.SIGINT:
        raise KeyboardInterrupt
    if monitor.signal:
        raise SystemExit(128 + monitor.signal)
    setup = dataclasses.replace(setup, trained_on=monitor.trained_on)
    return _result(folder, setup, monitor.state, monitor.metrics)


def _has_to_choose(
    algorithm: Algorithm | None, folder: RunFolder, resume: bool, replaces: bool
) -> bool:
    """Whether this starts the search of `Auto`, or goes on with one that was stopped."""
    if not isinstance(algorithm, Auto):
        return (
            resume and algorithm is None and choosing.has_begun(folder) and not folder.read_config()
        )
    if torchrun.is_active():
        raise UserError("Auto starts its own runs. Use it without torchrun, with --num-learners.")
    if not (folder.is_empty() or replaces or (resume and choosing.has_begun(folder))):
        raise _not_empty(folder)
    return True


def _not_empty(folder: RunFolder) -> UserError:
    return UserError(
        f"{folder.name} is not empty. Go on with its run with --resume (resume=True), replace it "
        "with --overwrite (overwrite=True), or choose another --out."
    )


def _open_folder(
    folder: RunFolder, resume: bool, replaces: bool, warm_start: PathLike | None, has_data: bool
) -> _Folder:
    """Refuses a folder that holds something else than what the user expects there."""
    config = None
    if resume:
        if checkpoint := folder.latest():
            config = checkpoint.manifest
            embedding.find_in_run(config["connectors"], folder.storage, folder.path)
            return _Folder(config, Resumed(checkpoint), config.get("warm_start"))
        config = folder.read_config()
        # With data and an empty folder, the same command starts a run and later goes on with it.
        if config is None and not (has_data and (folder.is_empty() or choosing.has_begun(folder))):
            raise UserError(f"{folder.name} holds no run to resume. Check the path.")
    elif not (folder.is_empty() or replaces or _holds_failed_start(folder)):
        raise _not_empty(folder)
    # A warm start that stopped before its first checkpoint has no weights of its own.
    warm_start = warm_start or (config or {}).get("warm_start")
    if warm_start is None:
        return _Folder(config, Start(), None)
    earlier = open_checkpoint(warm_start, ("policy", "learner"))
    return _Folder(config, WarmStart(earlier), checkpoint_address(warm_start, earlier))


def _holds_run_to_replace(folder: RunFolder, resume: bool) -> bool:
    if resume:
        raise UserError("Give --resume or --overwrite, not both.")
    is_ours = _holds_own_config(folder) or choosing.has_begun(folder)
    if not (is_ours or folder.is_empty()):
        raise UserError(
            f"{folder.name} holds files, but no run to overwrite. Choose another --out."
        )
    return is_ours


def _holds_failed_start(folder: RunFolder) -> bool:
    """Whether the folder holds a run that never reached a checkpoint, which may be replaced."""
    has_results = {"checkpoints", ONLINE}.intersection(folder.storage.entries(folder.path))
    return _holds_own_config(folder) and not has_results


def _holds_own_config(folder: RunFolder) -> bool:
    config = folder.read_json(CONFIG, Any)
    versions = config.get("versions") if isinstance(config, dict) else None
    return isinstance(versions, dict) and "offline-rl" in versions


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
