"""Runs independent trials side by side with Ray Tune."""

import contextlib
import functools
import io
import pickle
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import tune

from offline_rl.core import user_code
from offline_rl.core.errors import TrainingError
from offline_rl.distributed import resources
from offline_rl.execution import ray_runtime

_RESTARTS = 2


def run_trials(
    trials: Sequence[Callable[[], Any]], use_gpus: bool, on_result: Callable[[int, Any], None]
) -> None:
    """Gives each trial a CPU, and a GPU if there are any. One that dies is called again."""
    ray_runtime.init_ray()
    has_gpus = use_gpus and resources.has_cuda_gpus()
    pickled = [user_code.dumps(trial, ray.cloudpickle) for trial in trials]
    trainable = tune.with_resources(
        tune.with_parameters(_run_trial, pickled=pickled), {"cpu": 1, "gpu": int(has_gpus)}
    )
    listener = _Listener(on_result)
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        stack.enter_context(ray_runtime.quiet("ray.tune"))
        run_config = tune.RunConfig(
            storage_path=scratch,
            verbose=0,
            callbacks=[listener],
            failure_config=tune.FailureConfig(max_failures=_RESTARTS),
        )
        space = {"index": tune.grid_search(list(range(len(trials))))}
        # Tune prints a banner of its own, whatever its verbosity.
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        results = tune.Tuner(trainable, param_space=space, run_config=run_config).fit()
    if results.errors:
        raise TrainingError(f"A trial kept failing: {results.errors[0]}") from results.errors[0]
    if listener.count < len(trials):
        # Tune takes Ctrl-C for itself, and returns early.
        raise KeyboardInterrupt


def _run_trial(config: dict[str, int], pickled: list[bytes]) -> None:
    outcome = pickle.loads(pickled[config["index"]])()
    # In a list, since Tune would flatten a dict.
    tune.report({"outcome": [outcome]})


class _Listener(tune.Callback):
    def __init__(self, on_result: Callable[[int, Any], None]) -> None:
        self._on_result = on_result
        self.count = 0

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any
    ) -> None:
        self.count += 1
        self._on_result(trial.config["index"], result["outcome"][0])

    def __reduce__(self) -> Any:
        # Tune saves its callbacks for a restore that we never ask for.
        return functools.partial(_Listener, print), ()
