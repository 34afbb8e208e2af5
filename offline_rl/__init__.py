"""Logged trajectories in, a trained policy out.

The public surface is `__all__` here, in `offline_rl.connectors` and in `offline_rl.testing`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from offline_rl.core.process import importing
from offline_rl.core.version import VERSION

__version__ = VERSION

# Imported on first use, so that reading data never waits for torch.
_MODULE_OF = {
    "read": "data.opening",
    "from_arrays": "data.opening",
    "from_episodes": "data.opening",
    "from_ray": "data.opening",
    "mix": "data.mixing",
    "init_ray": "execution.choice",
    "Format": "data.formats.base",
    "register_format": "data.formats.registry",
    "Dataset": "data.dataset",
    "Episode": "core.episodes",
    "EpisodeBuffer": "loader.buffer",
    "inspect": "data.inspection",
    "prepare": "loader.preparing.prepare",
    "batches": "loader.batches",
    "Model": "models.config",
    "Algorithm": "algorithms.base",
    "Auto": "algorithms.auto",
    "BC": "algorithms.bc",
    "MARWIL": "algorithms.marwil",
    "IQL": "algorithms.iql",
    "CQL": "algorithms.cql",
    "TD3BC": "algorithms.td3bc",
    "ReBRAC": "algorithms.rebrac",
    "Flow": "algorithms.flow",
    "FlowQ": "algorithms.flowq",
    "train": "training.run",
    "sweep": "training.sweeping",
    "Scaling": "distributed.scaling",
    "Policy": "inference.policy",
    "load_policy": "inference.loading",
    "export": "inference.exporting",
    "evaluate": "evaluation.online",
    "evaluate_offline": "evaluation.offline",
    "compare": "evaluation.comparing",
    "make_env": "envs.making",
    "record": "recording.recorder",
    "UserError": "core.errors",
    "DataError": "core.errors",
    "TrainingError": "core.errors",
    "OfflineRLWarning": "core.errors",
}
__all__ = [
    "BC", "CQL", "IQL", "MARWIL", "TD3BC", "Algorithm", "Auto", "DataError", "Dataset", "Episode",
    "EpisodeBuffer", "Flow", "FlowQ", "Format", "Model", "OfflineRLWarning", "Policy", "ReBRAC",
    "Scaling", "TrainingError", "UserError", "batches", "compare", "evaluate", "evaluate_offline",
    "export", "from_arrays", "from_episodes", "from_ray", "init_ray", "inspect", "load_policy",
    "make_env", "mix", "prepare", "read", "record", "register_format", "sweep", "train",
]  # fmt: skip

if TYPE_CHECKING:
    from offline_rl.algorithms.auto import Auto
    from offline_rl.algorithms.base import Algorithm
    from offline_rl.algorithms.bc import BC
    from offline_rl.algorithms.cql import CQL
    from offline_rl.algorithms.flow import Flow
    from offline_rl.algorithms.flowq import FlowQ
    from offline_rl.algorithms.iql import IQL
    from offline_rl.algorithms.marwil import MARWIL
    from offline_rl.algorithms.rebrac import ReBRAC
    from offline_rl.algorithms.td3bc import TD3BC
    from offline_rl.core.episodes import Episode
    from offline_rl.core.errors import DataError, OfflineRLWarning, TrainingError, UserError
    from offline_rl.data.dataset import Dataset
    from offline_rl.data.formats.base import Format
    from offline_rl.data.formats.registry import register_format
    from offline_rl.data.inspection import inspect
    from offline_rl.data.mixing import mix
    from offline_rl.data.opening import from_arrays, from_episodes, from_ray, read
    from offline_rl.distributed.scaling import Scaling
    from offline_rl.envs.making import make_env
    from offline_rl.evaluation.comparing import compare
    from offline_rl.evaluation.offline import evaluate_offline
    from offline_rl.evaluation.online import evaluate
    from offline_rl.execution.choice import init_ray
    from offline_rl.inference.exporting import export
    from offline_rl.inference.loading import load_policy
    from offline_rl.inference.policy import Policy
    from offline_rl.loader.batches import batches
    from offline_rl.loader.buffer import EpisodeBuffer
    from offline_rl.loader.preparing.prepare import prepare
    from offline_rl.models.config import Model
    from offline_rl.recording.recorder import record
    from offline_rl.training.run import train
    from offline_rl.training.sweeping import sweep


def __getattr__(name: str) -> Any:
    if name in ("connectors", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing:
        module = importlib.import_module(f"{__name__}.{_MODULE_OF[name]}")
    # Later uses find it without this function.
    globals()[name] = getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "connectors", "testing"]
