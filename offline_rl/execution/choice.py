"""Chooses the engine that reads a dataset. Ray is imported only when it is needed."""

import importlib.util

from offline_rl.core.errors import UserError, import_ray, require_choice
from offline_rl.execution.engines import Engine, RayOptions

# Starting Ray takes about as long as reading this much in-process.
_SMALL_INPUT_BYTES = 2**30
_OPTION_GROUPS = ("read_kwargs", "map_batches_kwargs", "iter_batches_kwargs")
_REFUSED_OPTIONS = {"batch_format", "local_shuffle_buffer_size", "drop_last"}


def choose_engine(name: str, input_bytes: int, ray_options: RayOptions) -> Engine:
    require_choice("engine", name, "auto", "local", "ray")
    if name == "auto":
        wants_ray = input_bytes > _SMALL_INPUT_BYTES or bool(ray_options)
        name = "ray" if wants_ray and importlib.util.find_spec("ray") else "local"
    if name == "local":
        return Engine()
    import_ray()
    from offline_rl.execution.ray_engine import RayEngine

    return RayEngine(ray_options=ray_options)


def init_ray() -> None:
    """Uses the Ray that you started, also with `ray start`, or else starts a private one."""
    import_ray()
    from offline_rl.execution import ray_runtime

    ray_runtime.init_ray()


def check_ray_options(options: RayOptions) -> None:
    for group, settings in options.items():
        require_choice("A key of ray_options", group, *_OPTION_GROUPS)
        if refused := sorted(_REFUSED_OPTIONS & set(settings)):
            raise UserError(
                f"ray_options cannot set {refused[0]}: every block has to arrive as it was read, "
                "and the shuffling comes later. Leave it out."
            )
