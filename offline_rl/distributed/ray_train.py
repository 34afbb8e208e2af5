"""Starts the learners with Ray Train, and carries their reports to this process."""

import contextlib
import dataclasses
import functools
import os
import pickle
import queue
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ray
import ray.train
import ray.train.collective
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from offline_rl.core import user_code
from offline_rl.core.errors import TrainingError, UserError, WorkerLostError
from offline_rl.distributed import heartbeat, joining
from offline_rl.distributed.group import LearnerGroup
from offline_rl.distributed.resources import ResourceRequest
from offline_rl.execution import ray_runtime

# Takes a learner's report, and gives the answer to it.
Listener = Callable[[Any], Any]
# Gets the shared data, its place in the group, and a listener.
Work = Callable[[Any, LearnerGroup, Listener], object]
# Ray Train's errors for a process or node that went away. Most have no public name.
_LOSSES = {
    "PreemptionError": "its node was drained",
    "WorkerHealthCheckFailedError": "its process or node is gone",
    "WorkerHealthCheckTimeoutError": "it stopped answering",
    "WorkerGroupStartupFailedError": "it was lost while starting",
    "WorkerGroupStartupTimeoutError": "its resources were lost before it started",
}


def share(data: Any) -> Any:
    """Puts data in Ray's object store, where a node's learners map its arrays with no copy."""
    return ray.put(data)


def launch(
    work: Work,
    shared: Any,
    request: ResourceRequest,
    listener: Listener,
    is_interrupted: Callable[[], bool],
) -> None:
    """Runs `work` on every learner. Raises `WorkerLostError` if one of them dies."""
    relay = _start_relay()
    errors: list[BaseException] = []
    with tempfile.TemporaryDirectory() as scratch, ray_runtime.quiet("ray.train"):
        pickled_work = ray.put(user_code.dumps(work, ray.cloudpickle))
        trainer = _trainer(
            _WorkerInputs(pickled_work, shared, relay, os.getcwd()), request, scratch
        )
        # In the main thread, Ray Train would take over Ctrl-C, and no checkpoint would be saved.
        fitting = threading.Thread(target=_fit, args=(trainer, errors), daemon=True)
        fitting.start()
        try:
            has_ended = _answer_reports(relay, listener, fitting, is_interrupted)
        finally:
            # A learner that reports to a dead relay fails, and Ray Train then ends the rest.
            ray.kill(relay)
            fitting.join(30)
    if errors and has_ended:
        raise of_launch(errors[0]) from errors[0]


def _start_relay() -> Any:
    """A `_Relay` actor on this node."""
    here = ray_runtime.on_node()
    actor_class = ray.remote(_Relay)
    return actor_class.options(num_cpus=0, max_concurrency=8, scheduling_strategy=here).remote()


def _answer_reports(
    relay: Any, listener: Listener, fitting: threading.Thread, is_interrupted: Callable[[], bool]
) -> bool:
    """Passes reports to `listener` until training ends. Raises an error that a learner sends.

    Gives False if the user interrupts before any update, when there is nothing to save.
    """
    has_begun = False
    while has_begun or not is_interrupted():
        report = ray.get(relay.take.remote())
        if isinstance(report, Exception):
            raise report
        if report is not None:
            has_begun = True
            relay.answer.remote(listener(report))
        elif not fitting.is_alive():
            return True
    return False


def _fit(trainer: TorchTrainer, errors: list[BaseException]) -> None:
    try:
        trainer.fit()
    except BaseException as error:
        errors.append(error)


class _Relay:
    """A mailbox: learners `ask` and `tell`, and the launching process may `take` and `answer`."""

    def __init__(self) -> None:
        self._reports: queue.Queue[Any] = queue.Queue()
        self._answers: queue.Queue[Any] = queue.Queue()

    def ask(self, report: Any) -> Any:
        """Leaves a report, and waits for the answer."""
        self._reports.put(report)
        return self._answers.get()

    def tell(self, report: Any) -> None:
        self._reports.put(report)

    def take(self) -> Any:
        """The next report, or None if none comes soon."""
        try:
            return self._reports.get(timeout=0.2)
        except queue.Empty:
            return None

    def answer(self, answer: Any) -> None:
        self._answers.put(answer)


@dataclasses.dataclass(frozen=True)
class _WorkerInputs:
    """Ray references to the pickled `Work`, to the shared data, and to the `_Relay`."""

    work: Any
    shared: Any
    relay: Any
    working_folder: str


class _GPUsOnly(Backend):
    """A Ray Train backend that only lets a node's workers see each other's GPUs."""

    share_cuda_visible_devices = True


class _Unconnected(TorchConfig):
    """A `TorchConfig` that starts no process group, so that `_on_worker` can."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _GPUsOnly


def _trainer(inputs: _WorkerInputs, request: ResourceRequest, scratch: str) -> TorchTrainer:
    gpus = request.each.get("GPU", 0)
    backend = "nccl" if gpus == 1 else "gloo"
    # torch's usual rendezvous listens on every interface, so a private Ray uses a file.
    meeting_file = f"{scratch}/group" if ray_runtime.is_private() else None
    # Ray Train must not retry, since `training/launching.py` restarts from the last checkpoint.
    failure_options: dict[str, Any] = {"controller_failure_limit": 0}
    if hasattr(ray.train.FailureConfig, "max_preemption_failures"):
        # After a drained node, Ray would start again from where this launch began.
        failure_options["max_preemption_failures"] = 0
    failures = ray.train.FailureConfig(**failure_options)
    # On a busy laptop, Ray Train logs tracebacks about an autoscaler that is not there.
    logs = ray.train.LoggingConfig("CRITICAL" if ray_runtime.is_private() else "INFO")
    # Type checkers see the RunConfig of Ray Train's version 1, which has no logging_config.
    run_options: dict[str, Any] = {"failure_config": failures, "logging_config": logs}
    return TorchTrainer(
        lambda: _on_worker(inputs, backend, meeting_file),
        torch_config=_Unconnected(backend=backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=request.learners,
            use_gpu=bool(gpus),
            resources_per_worker=request.each,
            placement_strategy=request.scaling.placement,
        ),
        run_config=ray.train.RunConfig(storage_path=scratch, **run_options),
    )


def _on_worker(inputs: _WorkerInputs, backend: str, meeting_file: str | None) -> None:
    """One learner's main function."""
    # Ray Train has moved to a folder of its own. Another node may not have the user's.
    with contextlib.suppress(OSError):
        os.chdir(inputs.working_folder)
    context = ray.train.get_context()
    rank = context.get_world_rank()
    world = context.get_world_size()

    def listener(report: Any) -> Any:
        return ray.get(inputs.relay.ask.remote(report))

    try:
        store, first_host = _meeting_place(meeting_file, rank)
        start = functools.partial(
            dist.init_process_group, backend, store=store, rank=rank, world_size=world
        )
        on_node, local_rank = context.get_local_world_size(), context.get_local_rank()
        with joining.joined(start, _device(), world, on_node, local_rank, first_host) as group:
            group.share_cpus(ray_runtime.cpus_of_this_node())
            work: Work = pickle.loads(ray.get(inputs.work))
            work(ray.get(inputs.shared), group, listener)
    except Exception as error:
        if not is_lost_worker(error):
            ray.get(inputs.relay.tell.remote(of_learner(error, rank)))
        raise


def _meeting_place(file: str | None, rank: int) -> tuple[dist.Store, str | None]:
    """The store through which the learners find each other, and the host that serves it."""
    if file:
        return dist.FileStore(file), None
    host = ray.util.get_node_ip_address()
    server = dist.TCPStore(host, 0, is_master=True, wait_for_workers=False) if rank == 0 else None
    host, port = ray.train.collective.broadcast_from_rank_zero((host, server.port if server else 0))
    return server or dist.TCPStore(host, port), host


def _device() -> torch.device:
    if not ray.get_gpu_ids():
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            f"Ray gave a learner a GPU on {ray.util.get_node_ip_address()}, but torch "
            f"{torch.__version__} finds no CUDA device there. Install a CUDA build of torch that "
            "fits the driver on every node, or use device 'cpu'."
        )
    return torch.device(ray.train.torch.get_device())


def is_lost_worker(error: BaseException) -> bool:
    if isinstance(error, ray.exceptions.RayTaskError):
        return False
    if isinstance(error, WorkerLostError | ray.exceptions.RayError):
        return True
    return heartbeat.is_lost_peer(error)


def of_learner(error: Exception, rank: int) -> Exception:
    """The library's own errors as they are, and any other as a `TrainingError` with its place."""
    if isinstance(error, UserError | TrainingError):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return TrainingError(
        f"Learner {rank} failed at {frame.filename}:{frame.lineno}: {_described(error)}"
    )


def of_launch(error: BaseException) -> TrainingError:
    """Turns what `Trainer.fit` raised into a `WorkerLostError`, or else a `TrainingError`."""
    causes: list[BaseException] = [error]
    if isinstance(error, ray.train.ControllerError):
        causes = [error.controller_failure]
    elif isinstance(error, ray.train.WorkerGroupError):
        causes = list(error.worker_failures.values()) or causes
    # The others' errors only follow from a death, so that comes first.
    reasons = [_LOSSES[type(cause).__name__] for cause in causes if type(cause).__name__ in _LOSSES]
    reasons += [_described(cause)[:300] for cause in causes if is_lost_worker(cause)]
    if reasons:
        return WorkerLostError(f"A learner or its data worker died ({reasons[0]})")
    return TrainingError(
        f"The learners could not start: {_described(causes[0])}",
        "Check that every node has the same packages, and can reach the others.",
    )


def _described(error: BaseException) -> str:
    """The error's type and message, without the traceback that Ray adds for a task."""
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
