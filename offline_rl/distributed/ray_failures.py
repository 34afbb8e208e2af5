"""Tells a learner's death, after which a restart may work, from a fault that would come again."""

import re
import traceback

import ray
import ray.train
import torch.distributed as dist

from offline_rl.core.errors import TrainingError, UserError, WorkerLostError

# How gloo and NCCL tell of a peer that is gone. Their other errors would only happen again.
_PEER_IS_GONE = re.compile(
    r"connection (closed|reset)|broken pipe|read error|remote process exited|timed out|timeout",
    re.IGNORECASE,
)
# Ray Train's errors for a process or node that went away. Most have no public name.
_LOSSES = {
    "PreemptionError": "its node was drained",
    "WorkerHealthCheckFailedError": "its process or node is gone",
    "WorkerHealthCheckTimeoutError": "it stopped answering",
    "WorkerGroupStartupFailedError": "it was lost while starting",
    "WorkerGroupStartupTimeoutError": "its resources were lost before it started",
}


def is_lost_worker(error: BaseException) -> bool:
    if isinstance(error, ray.exceptions.RayTaskError):
        return False
    if isinstance(error, WorkerLostError | ray.exceptions.RayError):
        return True
    # gloo reports a broken connection as a plain RuntimeError.
    is_collective = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    return is_collective and bool(_PEER_IS_GONE.search(str(error)))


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
