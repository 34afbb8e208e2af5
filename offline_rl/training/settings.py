"""The settings of a run that are not the algorithm's."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from offline_rl.core import documents, serialization
from offline_rl.core.errors import MalformedError, UserError, require_choice, require_positive
from offline_rl.core.limits import parse_size
from offline_rl.distributed.scaling import Scaling
from offline_rl.envs.making import EnvLike

_LR_POWERS = {None: 0.0, "sqrt": 0.5, "linear": 1.0}
_LR_BATCH_SIZE = 256
_POSITIVE = (
    "max_seconds", "seq_len", "reuse", "num_learners", "log_every", "checkpoint_every",
    "keep", "eval_every", "eval_episodes", "chunk", "play", "online_steps", "updates_per_step",
)  # fmt: skip


class _Unset(enum.Enum):
    UNSET = enum.auto()

    def __repr__(self) -> str:
        return "<default>"


# For a keyword of `train` that is not given. It takes its default, or a resumed run's own value.
UNSET: Any = _Unset.UNSET


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings of a run, with their defaults. `train` explains each of them."""

    steps: int | None = None
    max_seconds: float | None = None
    stop_return: float | None = None
    seed: int = 0
    env: EnvLike | None = None
    action_scale: str = "auto"
    action_space: str = "auto"
    seq_len: int | None = None
    burn_in: int | None = None
    chunk: int | None = None
    play: int | None = None
    ema: float | None = None
    goals: bool = False
    online_steps: int | None = None
    updates_per_step: float = 1.0
    holdout: float = 0.05
    device: str = "auto"
    precision: str = "auto"
    fast: bool = True
    cuda_graphs: bool = False
    memory_budget: int | str | None = None
    stream: bool = False
    reuse: int = 1
    num_learners: int = 1
    scaling: Scaling | None = None
    lr_scaling: str | None = None
    log_every: int = 100
    checkpoint_every: int = 1000
    keep: int = 3
    eval_every: int | None = None
    eval_episodes: int = 10
    eval_parallel: bool = False

    def __post_init__(self) -> None:
        require_positive(**{name: getattr(self, name) for name in _POSITIVE})
        if not (self.online_steps and self.steps == 0):
            require_positive(steps=self.steps)
        require_choice("action_scale", self.action_scale, "auto", "raw", "normalized")
        require_choice("action_space", self.action_space, "auto", "discrete", "continuous")
        if self.env is not None and self.action_space != "auto":
            raise UserError("An environment has its own action space. Leave out --action-space.")
        require_choice("precision", self.precision, "auto", "fp32", "bf16")
        require_choice("device", self.device.partition(":")[0], "auto", "cpu", "cuda")
        require_choice("lr_scaling", self.lr_scaling, *_LR_POWERS)
        if not 0 <= self.holdout < 1 or self.seed < 0:
            raise UserError("holdout must be from 0 to below 1, and seed 0 or more.")
        if self.played > (self.chunk or 1):
            raise UserError(f"play is {self.play}, so chunk must be at least that. Add --chunk.")
        if self.ema is not None and not 0 < self.ema < 1:
            raise UserError(f"ema must be between 0 and 1, such as 0.999, but is {self.ema}.")
        if self.memory_budget is not None:
            parse_size(self.memory_budget)
        if self.env is None and (self.stop_return is not None or self.eval_every):
            raise UserError("stop_return and eval_every need an environment. Add --env (env=).")
        if self.env is None and self.online_steps:
            raise UserError("online_steps needs an environment to play. Add --env (env=).")

    @staticmethod
    def of(given: dict[str, Any]) -> "Settings":
        if unknown := [name for name in given if name not in SETTING_NAMES]:
            raise UserError(
                f"train has no setting {unknown[0]!r}. lr and batch_size belong to the algorithm, "
                f"as in BC(lr=3e-4). The settings are: {', '.join(SETTING_NAMES)}."
            )
        if isinstance(given.get("scaling"), dict):
            given = given | {"scaling": Scaling(**given["scaling"])}
        return Settings(**given)

    @staticmethod
    def from_file(values: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that a config file gives, in the types that they must have."""
        try:
            settings = documents.fields_of(Settings, values)
            if settings.get("scaling") is not None:
                settings["scaling"] = Scaling(**documents.fields_of(Scaling, settings["scaling"]))
        except (MalformedError, TypeError) as error:
            raise UserError(f"In the config's settings, {error}. Repair the file.") from error
        return settings

    @property
    def played(self) -> int:
        """How many actions of a chunk are played. The default is all."""
        return self.play or self.chunk or 1

    @property
    def evaluates_every(self) -> int | None:
        if self.eval_every is None and self.stop_return is not None:
            return self.checkpoint_every
        return self.eval_every

    def lr_factor(self, batch_size: int) -> float:
        return float((batch_size / _LR_BATCH_SIZE) ** _LR_POWERS[self.lr_scaling])

    def for_learners(self) -> "Settings":
        """A copy with `""` for any environment, since a factory may not be picklable."""
        return dataclasses.replace(self, env=None if self.env is None else "")

    def to_json(self) -> dict[str, Any]:
        fields = dict(vars(self))
        fields["env"] = self.env if isinstance(self.env, str) else None
        fields["scaling"] = dataclasses.asdict(self.scaling) if self.scaling else None
        return serialization.as_json(fields, "The run")


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))
