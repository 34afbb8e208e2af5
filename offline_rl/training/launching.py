"""Starts a run's learners: in this process, or on Ray with restarts."""

import dataclasses
import functools
import math
import os
from typing import TYPE_CHECKING

import torch

from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import TrainingError, UserError, WorkerLostError, import_ray, warn
from offline_rl.core.memory import Budget, budget_bytes
from offline_rl.distributed.group import LearnerGroup
from offline_rl.distributed.scaling import Scaling
from offline_rl.loader.opening import OpenData
from offline_rl.training import devices
from offline_rl.training.loop import learn
from offline_rl.training.monitor import RunMonitor
from offline_rl.training.settings import Settings
from offline_rl.training.setup import RunSetup
from offline_rl.training.task import LearnerTask, Listener

if TYPE_CHECKING:
    from offline_rl.distributed.resources import ResourceRequest, Tell

_FIRST_WAIT_SECONDS, _REPLACEMENT_SECONDS = 10, 120
_IN_RAY_JOB = "RAY_JOB_CONFIG_JSON_ENV_VAR"


def resources_for(settings: Settings, tell: "Tell") -> "ResourceRequest | None":
    """Waits for the learners' resources on Ray. Gives None for one learner in this process."""
    is_plain = settings.num_learners == 1 and settings.scaling is None
    # A submitted job starts on the head, which often has no GPU, or is not meant for work.
    may_move = _IN_RAY_JOB in os.environ and not torch.cuda.is_available()
    if is_plain and not may_move:
        return None
    devices.refuse_index(settings.device)
    import_ray()
    from offline_rl.distributed.resources import ResourceRequest

    use_gpus = None if settings.device == "auto" else settings.device != "cpu"
    scaling = settings.scaling or Scaling()
    resources = ResourceRequest.of(settings.num_learners, scaling, use_gpus, tell)
    if is_plain and "GPU" not in resources.each and resources.fits_here():
        return None
    # Wait before reading the data, since its plan depends on the memory of the learners' nodes.
    if shortage := resources.wait(_FIRST_WAIT_SECONDS, tell):
        raise UserError(shortage)
    tell(f"Learners: {resources}")
    return resources


def budget_for(
    settings: Settings, group: LearnerGroup | None, resources: "ResourceRequest | None"
) -> Budget:
    """The memory that the data may take, on the smallest node that a learner may be on."""
    budget = budget_bytes(settings.memory_budget)
    if group:
        return Budget(budget, group.world, shared_bytes=math.inf)
    if resources is None:
        return Budget(budget)
    if settings.memory_budget is None:
        budget = int(min(budget, resources.smallest("memory", "object_store_memory") / 2))
    return Budget(budget, resources.learners, resources.smallest("object_store_memory"))


def run_here(setup: RunSetup, monitor: RunMonitor) -> None:
    """One learner, in this process. Its data workers may still be Ray's, and may die."""
    device = devices.local_device(setup.task.settings.device)
    restarts = Scaling().max_restarts
    for attempt in range(restarts + 1):
        task = dataclasses.replace(setup.task, start=monitor.state)
        try:
            with devices.using(device):
                learn(task, LearnerGroup(device), monitor)
            return
        except WorkerLostError as error:
            if not _prepare_restart(monitor, error, attempt, restarts):
                return


def run_on_ray(
    setup: RunSetup, monitor: RunMonitor, resources: "ResourceRequest", tell: "Tell"
) -> None:
    """The learners as Ray Train workers. After a death, all start again from the checkpoint."""
    from offline_rl.distributed import ray_train

    shared_arrays = ray_train.share(setup.task.data.arrays)
    # The object store has a copy now, so ours can go.
    setup.task = task = dataclasses.replace(setup.task, data=_for_any_node(setup.task.data))
    restarts = resources.scaling.max_restarts

    def is_interrupted() -> bool:
        return monitor.signal is not None

    for attempt in range(restarts + 1):
        if shortage := resources.wait(_REPLACEMENT_SECONDS, tell, is_interrupted):
            raise TrainingError(f"{shortage} --resume goes on from step {monitor.state.step}.")
        if is_interrupted():
            return
        work = functools.partial(_learn_on_worker, dataclasses.replace(task, start=monitor.state))
        try:
            ray_train.launch(work, shared_arrays, resources, monitor, is_interrupted)
            return
        except WorkerLostError as error:
            if not _prepare_restart(monitor, error, attempt, restarts):
                return


def _learn_on_worker(
    task: LearnerTask,
    arrays: EpisodeArrays | None,
    group: LearnerGroup,
    send: Listener,
) -> None:
    """The monitor is in another process, and gets the weights only as the report's `state`."""
    task = dataclasses.replace(task, data=dataclasses.replace(task.data, arrays=arrays))
    learn(task, group, lambda report: send(dataclasses.replace(report, networks=None)))


def _prepare_restart(
    monitor: RunMonitor, error: WorkerLostError, attempt: int, restarts: int
) -> bool:
    """Whether to start again. Raises once the restarts are used up."""
    if monitor.signal:
        return False
    step = monitor.state.step
    if attempt == restarts:
        raise TrainingError(
            f"{error}. Gave up after {restarts} restarts. --resume goes on from step {step}."
        ) from error
    warn(f"{error}. Starting again from step {step} (restart {attempt + 1} of {restarts}).")
    monitor.rewind()
    return True


def _for_any_node(data: OpenData) -> OpenData:
    """The data without its arrays, made readable on nodes that lack the driver's cache."""
    from offline_rl.execution import ray_runtime
    from offline_rl.execution.ray_engine import RayEngine

    source = data.source
    if source is not None and data.memory.mode == "streamed":
        engine = source.engine
        if not engine.in_process or (engine.reads_here and ray_runtime.has_other_nodes()):
            engine = RayEngine(
                ray_options=engine.ray_options,
                reads_here=engine.reads_here,
                beside_learners=True,
                node=ray_runtime.this_node(),
            )
        source = dataclasses.replace(source, engine=engine)
    return dataclasses.replace(data, arrays=None, source=source, fetch=ray_runtime.file_fetcher())
