"""Runs a plan's learners: in this process, or on Ray with restarts."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import torch

from offline_rl.core.errors import TrainingError, UserError, WorkerLostError, import_ray, warn
from offline_rl.distributed.group import Group
from offline_rl.distributed.scaling import Scaling
from offline_rl.training.loop import learn
from offline_rl.training.monitor import Supervisor
from offline_rl.training.settings import Settings
from offline_rl.training.setup import Plan
from offline_rl.training.task import Job

if TYPE_CHECKING:
    from offline_rl.distributed.resources import Request

_FIRST_WAIT_SECONDS, _REPLACEMENT_SECONDS = 10, 120


def local_device(name: str) -> torch.device:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise UserError("device is 'cuda', but torch finds no CUDA device. Use 'auto' or 'cpu'.")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device(name if ":" in name else f"cuda:{torch.cuda.current_device()}")


def request_for(settings: Settings) -> "Request | None":
    """What to ask of Ray, or None for one learner in this process."""
    if settings.num_learners == 1 and settings.scaling is None:
        return None
    import_ray()
    from offline_rl.distributed.resources import Request

    use_gpus = None if settings.device == "auto" else settings.device != "cpu"
    return Request.of(settings.num_learners, settings.scaling or Scaling(), use_gpus)


def run(plan: Plan, supervisor: Supervisor, request: "Request | None", on_ray_data: bool) -> None:
    """After a worker's death, the learners start again from the last checkpoint."""
    restarts = (request.scaling if request else Scaling()).max_restarts
    job = plan.job
    if request is not None:
        from offline_rl.distributed import ray_train

        shared, plan.store = ray_train.share(plan.store), None
        job = _with_reading_share(job, request, on_ray_data)
    for attempt in range(restarts + 1):
        job = dataclasses.replace(job, start=supervisor.state)
        try:
            if request is None:
                device = local_device(job.settings.device)
                with torch.random.fork_rng([device] if device.type == "cuda" else []):
                    learn(job, plan.store, Group(device), supervisor)
            elif shortage := request.wait(_REPLACEMENT_SECONDS if attempt else _FIRST_WAIT_SECONDS):
                raise (TrainingError if attempt else UserError)(shortage)
            else:
                ray_train.launch(functools.partial(learn, job), shared, request, supervisor)
            return
        except WorkerLostError as error:
            if supervisor.signal:
                return
            if attempt == restarts:
                raise TrainingError(
                    f"{error}. Gave up after {restarts} restarts. --resume goes on from step "
                    f"{supervisor.state.step}."
                ) from error
            warn(
                f"{error}. Starting again from step {supervisor.state.step} (restart "
                f"{attempt + 1} of {restarts})."
            )
            supervisor.rewind()


def _with_reading_share(job: Job, request: "Request", on_ray_data: bool) -> Job:
    if job.shards is None or not on_ray_data:
        return job
    from offline_rl.execution.ray_engine import RayEngine

    if not request.data_cpus and not request.scaling.wait_for_resources:
        raise UserError(
            f"{request.learners} learners with {request.each['CPU']:g} CPUs each leave none to "
            "read the streamed data. Lower --cpus-per-learner."
        )
    own = job.shards.engine
    engine = RayEngine(request.data_cpus or 1, own.queue_bytes, own.ray_options)
    return dataclasses.replace(job, shards=dataclasses.replace(job.shards, engine=engine))
