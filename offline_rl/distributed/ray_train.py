"""Starts the learners with Ray Train, and carries their reports to this process."""

import dataclasses
import logging
import pickle
import queue
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from offline_rl.core import user_code
from offline_rl.core.errors import TrainingError, UserError, WorkerLostError
from offline_rl.distributed.group import LearnerGroup
from offline_rl.distributed.resources import ResourceRequest
from offline_rl.execution import ray_runtime

# Takes a report, and says whether to stop.
Listener = Callable[[Any], bool]
# Gets the shared data, its place in the group, and a listener.
Work = Callable[[Any, LearnerGroup, Listener], object]


def share(data: Any) -> Any:
    """Arrays in the object store are mapped, not copied, by all the learners on a node."""
    return ray.put(data)


def launch(work: Work, shared: Any, request: ResourceRequest, listener: Listener) -> None:
    """Runs `work` on every learner. Raises `WorkerLostError` if one of them dies."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    relay: Any = (
        ray.remote(_Relay).options(num_cpus=0, max_concurrency=8, scheduling_strategy=here).remote()
    )
    outcome: list[BaseException] = []
    with tempfile.TemporaryDirectory() as scratch:
        trainer = _trainer(
            _Start(ray.put(user_code.dumps(work, ray.cloudpickle)), shared, relay), request, scratch
        )
        # In the main thread, Ray Train would take over Ctrl-C, and no checkpoint would be saved.
        fitting = threading.Thread(target=_fit, args=(trainer, outcome), daemon=True)
        fitting.start()
        try:
            while (report := ray.get(relay.take.remote())) is not None or fitting.is_alive():
                if isinstance(report, Exception):
                    raise report
                if report is not None:
                    relay.answer.remote(listener(report))
        finally:
            # A learner that reports to a dead relay fails, and Ray Train then ends the rest.
            ray.kill(relay)
            fitting.join(30)
    for error in outcome:
        cause = str(error).strip().splitlines()
        raise WorkerLostError(
            f"A learner or its data worker died ({' '.join(cause[:3])[:300]})"
        ) from error


def _fit(trainer: TorchTrainer, outcome: list[BaseException]) -> None:
    try:
        trainer.fit()
    except BaseException as error:
        outcome.append(error)


class _Relay:
    def __init__(self) -> None:
        self._reports: queue.Queue[Any] = queue.Queue()
        self._answers: queue.Queue[bool] = queue.Queue()

    def ask(self, report: Any) -> bool:
        self._reports.put(report)
        return self._answers.get()

    def tell(self, report: Any) -> None:
        self._reports.put(report)

    def take(self) -> Any:
        try:
            return self._reports.get(timeout=0.2)
        except queue.Empty:
            return None

    def answer(self, stop: bool) -> None:
        self._answers.put(stop)


@dataclasses.dataclass(frozen=True)
class _Start:
    work: Any
    shared: Any
    relay: Any


class _GPUsOnly(Backend):
    share_cuda_visible_devices = True


class _Unconnected(TorchConfig):
    """Leaves the process group to us."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _GPUsOnly


def _trainer(start: _Start, request: ResourceRequest, scratch: str) -> TorchTrainer:
    gpus = request.each.get("GPU", 0)
    backend = "nccl" if gpus == 1 else "gloo"
    # torch's usual rendezvous listens on every interface, so on our own Ray they meet in a file.
    meeting = f"file://{scratch}/group" if ray_runtime.is_private() else None
    if meeting:
        logging.getLogger("ray.train").setLevel(logging.CRITICAL)
    # Restarts are ours to count. -1 tries for ever to place the learners.
    attempts: dict[str, Any] = {
        "controller_failure_limit": -int(request.scaling.wait_for_resources)
    }
    failures = ray.train.FailureConfig(**attempts)
    return TorchTrainer(
        lambda: _on_worker(start, backend, meeting),
        torch_config=(_Unconnected if meeting else TorchConfig)(backend=backend),
        scaling_config=ray.train.ScalingConfig(
            num_workers=request.learners,
            use_gpu=bool(gpus),
            resources_per_worker=request.each,
            placement_strategy=request.scaling.placement,
        ),
        run_config=ray.train.RunConfig(storage_path=scratch, failure_config=failures),
    )


def _on_worker(start: _Start, backend: str, meeting: str | None) -> None:
    context = ray.train.get_context()
    rank, world = context.get_world_rank(), context.get_world_size()
    if meeting:
        dist.init_process_group(backend, meeting, rank=rank, world_size=world)
    device = ray.train.torch.get_device() if ray.get_gpu_ids() else torch.device("cpu")
    group = LearnerGroup(device, rank, world, context.get_local_world_size(), connected=True)
    group.share_cpus(ray_runtime.cpus_of_this_node())
    try:
        work: Work = pickle.loads(ray.get(start.work))
        work(
            ray.get(start.shared),
            group,
            lambda report: bool(ray.get(start.relay.ask.remote(report))),
        )
    except Exception as error:
        if not _follows_from_a_death(error):
            ray.get(start.relay.tell.remote(_as_message(error, rank)))
        raise


def _follows_from_a_death(error: Exception) -> bool:
    lost = WorkerLostError | ray.exceptions.RayError | dist.DistError
    broken_link = isinstance(error, RuntimeError) and "gloo" in str(error).lower()
    return (isinstance(error, lost) or broken_link) and not isinstance(
        error, ray.exceptions.RayTaskError
    )


def _as_message(error: Exception, rank: int) -> Exception:
    if isinstance(error, UserError | TrainingError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    return TrainingError(
        f"Learner {rank} failed at {place.filename}:{place.lineno}: {type(error).__name__}: {error}"
    )
