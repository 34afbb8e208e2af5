"""The contract test that the built-in connectors pass, for your own as well."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors import base
from offline_rl.connectors.base import Augmentation, Decoder, Target
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Space
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.opening import from_arrays
from offline_rl.inference.actor import Actor, EnvSpec
from offline_rl.inference.exporting import is_exportable
from offline_rl.inference.policy import zeros
from offline_rl.inference.policy_spec import PolicySpec, stats_to_tensors
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.models.config import Model
from offline_rl.models.networks import NetworkFactory

__all__ = ["check_connector"]
_STEPS = 24


def check_connector(
    connector: Any, data: Dataset | None = None, *, before: Sequence[Any] = ()
) -> None:
    """Raises `AssertionError`, with the reason, if the connector breaks the contract.

    It checks that the declared shapes hold, that no row depends on another or on the future, that
    acting gives what training does, that an inverse undoes the stage, and that the connector
    survives saving and, unless it is CPU-only, `torch.export`.

    Args:
        data: Something to try it on. The default has vector observations and actions.
        before: The connectors that come first, such as `DecodePNG()`.
    """
    source = source_of(data or _vectors())
    try:
        chain = fitting.fitted_chain([*before, connector], source)
        restored = [
            base.restore(json.loads(json.dumps(base.describe(c)))) for c in chain.connectors if c
        ]
        again = build(restored, source.schema.specs, chain.stats, source.sample.columns)
        stages = [stage for stage in chain.stages.values() if stage.number == len(chain.connectors)]
        _require(bool(stages), "It does not apply to any column of this data.")
        for index in range(min(3, len(source.sample))):
            episode = source.sample.select(slice(index, index + 1))
            arrays, steps = _prepared(chain, episode), np.arange(min(_STEPS, episode.steps))
            trained = _values(chain, arrays, steps)
            for name, values in trained.items():
                expected = chain.output_specs[name].shape
                _require(
                    values.shape[1:] == expected,
                    f"'{name}' has shape {list(values.shape[1:])} on real rows, not "
                    f"{list(expected)}.",
                )
            _require_same(
                trained,
                _values(again, _prepared(again, episode), steps),
                "after saving and loading",
            )
            _check_stages(chain, stages, arrays, steps)
            if source.schema.ordered:
                _check_acting(chain, arrays, trained)
    except UserError as error:
        raise AssertionError(str(error)) from error
    for stage in stages:
        exported = not (
            stage.cpu_only or isinstance(stage.connector, Decoder | Target | Augmentation)
        )
        _require(
            not exported or is_exportable(chain.spec, stage, "pt2"),
            f"{stage} does not pass through torch.export. Avoid branching on values and "
            "len(tensor), or set cpu_only = True.",
        )


def _vectors() -> Dataset:
    rng = np.random.default_rng(0)
    obs, actions = rng.normal(size=(30, 5)), rng.uniform(-2, 2, (30, 2))
    return from_arrays(
        obs, actions, 3 * rng.normal(size=30), terminated=np.isin(np.arange(30), [0, 11, 29])
    )


def _prepared(chain: Chain, episode: Any) -> EpisodeArrays:
    """The episode's own columns, with the targets beside them."""
    outputs = {f"all/{key}": key for key in [*chain.inputs, *chain.outputs.values()]}
    batch_plan = BatchPlan(dataclasses.replace(chain, outputs=outputs), ["all"], SampleSpec())
    return batch_plan.start(episode)


def _moments(chain: Chain, arrays: EpisodeArrays, steps: np.ndarray) -> ArrayStepReader:
    return ArrayStepReader.at(chain, arrays, np.repeat(arrays.entries, len(steps)), steps)


def _values(chain: Chain, arrays: EpisodeArrays, steps: np.ndarray) -> dict[str, Tensor]:
    keys = {name: key for name, key in chain.outputs.items() if not chain.spec(key).encoding}
    return {name: chain.value(key, _moments(chain, arrays, steps)) for name, key in keys.items()}


def _check_stages(
    chain: Chain, stages: list[Any], arrays: EpisodeArrays, steps: np.ndarray
) -> None:
    for stage in (s for s in stages if not isinstance(s.connector, Decoder | Target)):
        inputs = chain.stage_inputs(stage, _moments(chain, arrays, steps))
        if isinstance(stage.connector, Augmentation):
            inputs.append(
                torch.rand(
                    len(steps), stage.connector.draws, generator=torch.Generator().manual_seed(0)
                )
            )
        together = {stage.connector.writes: stage(*(x.clone() for x in inputs))}
        alone = torch.cat([stage(*(x[row : row + 1].clone() for x in inputs)) for row in steps])
        _require_same(
            together,
            {stage.connector.writes: alone},
            "when rows come one at a time: it must not mix rows, keep state or draw its own "
            "random numbers",
        )
        if hasattr(stage.connector, "inverse"):
            _require_same(
                {"action": inputs[0]}, {"action": stage.invert(alone)}, "after its inverse"
            )


def _check_acting(chain: Chain, arrays: EpisodeArrays, trained: dict[str, Tensor]) -> None:
    """Acting gets each step only when it comes, so equal values also rule out reading ahead."""
    actions = {
        n: Space.of(False, chain.inputs[n].shape, "float32", -1, 1)
        for n in column_names.under("action", chain.inputs)
    }
    factory = NetworkFactory(
        Model(encoder="mlp", hidden=()), model_inputs(chain.output_specs), actions
    )
    policy_spec = PolicySpec.of(chain, factory, False, EnvSpec(actions), None)
    weights = factory.policy().state_dict(prefix="networks.policy.")
    actor: Actor = policy_spec.policy(weights | stats_to_tensors(chain.stats))._actor
    decoded = {
        s.connector.column: s.output
        for s in chain.stages.values()
        if isinstance(s.connector, Decoder)
    }
    state = zeros(actor.state_specs, 1)
    for t in range(len(next(iter(trained.values())))):

        def logged(name: str, t: int = t) -> Tensor:
            return chain.value(decoded.get(name, name), _moments(chain, arrays, np.array([t])))

        inputs = {name: logged(name, max(0, t - (name == "reward"))) for name in actor.input_specs}
        seen, state = actor.model_inputs(inputs, state)
        _require_same(
            {name: trained[name][t : t + 1] for name in seen}, seen, f"when acting, at step {t}"
        )
        state = actor.remember({name: logged(name) for name in actions}, state)


def _require_same(left: dict[str, Tensor], right: dict[str, Tensor], when: str) -> None:
    for name, values in left.items():
        same = values.shape == right[name].shape and torch.allclose(
            values.double(), right[name].double(), 1e-4, 1e-5
        )
        _require(same, f"'{name}' is different {when}.")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
