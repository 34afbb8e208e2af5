"""Logged trajectories in, a trained policy out.

The public surface is `__all__` here, in `offline_rl.connectors` and in `offline_rl.testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Imported on first use, so that reading data never waits for torch.
_HOMES = {
    "read": "io.reading",
    "from_arrays": "io.reading",
    "from_ray": "io.reading",
    "init_ray": "io.ray_runtime",
    "Dataset": "io.dataset",
    "Episode": "episodes",
    "EpisodeBuffer": "buffer",
    "inspect": "inspection",
    "batches": "feeding.user_loop",
    "Model": "models.config",
    "Algorithm": "algorithms.base",
    "BC": "algorithms.bc",
    "MARWIL": "algorithms.marwil",
    "IQL": "algorithms.iql",
    "CQL": "algorithms.cql",
    "train": "training.run",
    "Scaling": "distributed.scaling",
    "Policy": "policy",
    "load_policy": "checkpoints.loading",
    "export": "exporting",
    "evaluate": "evaluation.online",
    "evaluate_offline": "evaluation.offline",
    "make_env": "envs.making",
    "record": "recording",
    "UserError": "errors",
    "DataError": "errors",
    "TrainingError": "errors",
    "OfflineRLWarning": "errors",
}
__all__ = [
    "BC", "CQL", "IQL", "MARWIL", "Algorithm", "DataError", "Dataset", "Episode", "EpisodeBuffer",
    "Model", "OfflineRLWarning", "Policy", "Scaling", "TrainingError", "UserError", "batches",
    "evaluate", "evaluate_offline", "export", "from_arrays", "from_ray", "init_ray", "inspect",
    "load_policy", "make_env", "read", "record", "train",
]  # fmt: skip

if TYPE_CHECKING:
    from offline_rl.algorithms.base import Algorithm
    from offline_rl.algorithms.bc import BC
    from offline_rl.algorithms.cql import CQL
    from offline_rl.algorithms.iql import IQL
    from offline_rl.algorithms.marwil import MARWIL
    from offline_rl.buffer import EpisodeBuffer
    from offline_rl.checkpoints.loading import load_policy
    from offline_rl.distributed.scaling import Scaling
    from offline_rl.envs.making import make_env
    from offline_rl.episodes import Episode
    from offline_rl.errors import DataError, OfflineRLWarning, TrainingError, UserError
    from offline_rl.evaluation.offline import evaluate_offline
    from offline_rl.evaluation.online import evaluate
    from offline_rl.exporting import export
    from offline_rl.feeding.user_loop import batches
    from offline_rl.inspection import inspect
    from offline_rl.io.dataset import Dataset
    from offline_rl.io.ray_runtime import init_ray
    from offline_rl.io.reading import from_arrays, from_ray, read
    from offline_rl.models.config import Model
    from offline_rl.policy import Policy
    from offline_rl.recording import record
    from offline_rl.training.run import train


def __getattr__(name: str) -> Any:
    if name in ("connectors", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "connectors", "testing"]
