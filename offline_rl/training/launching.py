"""Runs a plan's learners: in this process, or on Ray with restarts."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import torch

from offline_rl.core.errors import TrainingError, UserError, WorkerLostError, import_ray, warn
from offline_rl.distributed.group import LearnerGroup
from offline_rl.distributed.scaling import Scaling
from offline_rl.training.loop import learn
from offline_rl.training.monitor import RunMonitor
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerTask

if TYPE_CHECKING:
    from offline_rl.distributed.resources import ResourceRequest

_FIRST_WAIT_SECONDS, _REPLACEMENT_SECONDS = 10, 120


def local_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("device is 'cuda', but torch finds no CUDA device. Use 'auto' or 'cpu'.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device(name if ":" in name else f"cuda:{torch.cuda.current_device()}")


def request_for(settings: Settings) -> "ResourceRequest | None":
    """What to ask of Ray, or None for one learner in this process."""
    if settings.num_learners == 1 and settings.scaling is None:
        return None
    import_ray()
    from offline_rl.distributed.resources import ResourceRequest

    use_gpus = None if settings.device == "auto" else settings.device != "cpu"
    return ResourceRequest.of(settings.num_learners, settings.scaling or Scaling(), use_gpus)


def run(
    plan: RunSetup, monitor: RunMonitor, request: "ResourceRequest | None", on_ray_data: bool
) -> None:
    """After a worker's death, the learners start again from the last checkpoint."""
    restarts = (request.scaling if request else Scaling()).max_restarts
    task = plan.task
    if request is not None:
        from offline_rl.distributed import ray_train

        shared, plan.arrays = ray_train.share(plan.arrays), None
        task = _with_reading_share(task, request, on_ray_data)
    for attempt in range(restarts + 1):
        task = dataclasses.replace(task, start=monitor.state)
        try:
            if request is None:
                device = local_device(task.settings.device)
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    learn(task, plan.arrays, LearnerGroup(device), monitor)
            elif shortage := request.wait(_REPLACEMENT_SECONDS if attempt else _FIRST_WAIT_SECONDS):
                raise (TrainingError if attempt else UserError)(shortage)
            else:
                ray_train.launch(functools.partial(learn, task), shared, request, monitor)
            return
        except WorkerLostError as error:
            if monitor.signal:
                return
            if attempt == restarts:
                raise TrainingError(
                    f"{error}. Gave up after {restarts} restarts. --resume goes on from step "
                    f"{monitor.state.step}."
                ) from error
            warn(
                f"{error}. Starting again from step {monitor.state.step} (restart "
                f"{attempt + 1} of {restarts})."
            )
            monitor.rewind()


def _with_reading_share(
    task: LearnerTask, request: "ResourceRequest", on_ray_data: bool
) -> LearnerTask:
    if task.shards is None or not on_ray_data:
        return task
    from offline_rl.execution.ray_engine import RayEngine

    if not request.data_cpus and not request.scaling.wait_for_resources:
        raise UserError(
            f"{request.learners} learners with {request.each['CPU']:g} CPUs each leave none to "
            "read the streamed data. Lower --cpus-per-learner."
        )
    own = task.shards.engine
    engine = RayEngine(request.data_cpus or 1, own.queue_bytes, own.ray_options)
    return dataclasses.replace(task, shards=dataclasses.replace(task.shards, engine=engine))
