"""Fingerprints a user's stages by their outputs on fixed inputs, to detect later edits."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors import base
from offline_rl.connectors.base import Augmentation, Decoder, Target
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, StageInput
from offline_rl.core import code_identity
from offline_rl.core.errors import UserError
from offline_rl.core.randomness import uniform
from offline_rl.seeding import seeded

# The inputs are made up, since real rows must not be saved with a policy.
_SCALES = (0.1, 2, 30, 1000)
_ROWS = 16
_MOST_NUMBERS = 2**18
Description = Mapping[str, Any]


def described(chain: Chain) -> list[dict[str, Any] | None]:
    """The chain's connectors as JSON. A user's connector has its fingerprint in `origin`."""
    descriptions = [None if each is None else base.describe(each) for each in chain.connectors]
    for number, description in enumerate(descriptions, 1):
        if description and "origin" in description:
            stages = [stage for stage in chain.stages.values() if stage.number == number]
            results = _results(chain, stages, seed=0)
            # A stage that draws random numbers has no results to compare.
            if results == _results(chain, stages, seed=1):
                description["origin"]["results"] = results
    return descriptions


def require_unchanged(
    saved: Sequence[Description | None], now: Sequence[Description | None], since: str, advice: str
) -> None:
    """Compares the descriptions pairwise, and raises if a user's code has changed since `saved`."""
    for old, new in zip(saved, now, strict=False):
        if old and new and code_identity.has_changed(old.get("origin", {}), new.get("origin", {})):
            raise UserError(
                f"Your {old.get('function') or old['name']!r} has changed since {since}, in its "
                f"code or in a constant that it uses. Use the code as it was in "
                f"{old['origin']['module']}.py, or {advice}."
            )


@torch.no_grad()
def _results(chain: Chain, stages: list[Stage], seed: int) -> list[list[float]]:
    results = []
    with seeded(seed):
        for stage in stages:
            if isinstance(stage.connector, Decoder | Target | Augmentation):
                continue
            for scale in _SCALES:
                results.append(_summary(stage, _inputs(chain, stage.inputs, scale)))
                if hasattr(stage.connector, "inverse"):
                    sources = [StageInput(stage.output, 0), *stage.inverse_inputs]
                    results.append(_summary(stage.invert, _inputs(chain, sources, scale)))
    # With no input that the stages take, there is nothing to compare.
    return results if any(results) else []


def _inputs(chain: Chain, sources: Sequence[StageInput], scale: float) -> list[Tensor]:
    """Fixed test inputs in [-scale, scale]. The first row is rounded, to cover integers and 0."""
    specs = [chain.spec(source.key) for source in sources]
    rows = int(np.clip(_MOST_NUMBERS // max(1, *(spec.nbytes for spec in specs)), 2, _ROWS))
    tensors = []
    for number, (source, spec) in enumerate(zip(sources, specs, strict=True)):
        values = scale * _pattern((rows, *source.steps_shape, *spec.shape), number)
        values[0] = np.round(values[0])
        if not spec.is_float:
            # Whole numbers often serve as indices.
            values = np.abs(values).astype(np.int64)
        tensors.append(torch.from_numpy(values.astype(spec.dtype)))
    return tensors


def _pattern(shape: tuple[int, ...], seed: int) -> Any:
    return 2 * uniform(seed, np.arange(np.prod(shape, dtype=int))).astype(float).reshape(shape) - 1


def _summary(run: Callable[..., Tensor], inputs: list[Tensor]) -> list[float]:
    """The output's norm and two random projections of it, or nothing if the stage raises."""
    try:
        with np.errstate(all="ignore"):
            output = run(*inputs).double().nan_to_num(0, 0, 0).flatten().numpy()
    except UserError:
        return []
    projections = _pattern((2, len(output)), seed=100) * output
    return [float(np.sqrt((output**2).sum())), *projections.sum(1).tolist()]
