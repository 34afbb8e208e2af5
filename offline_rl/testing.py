"""`check_connector`: the contract test for connectors, both built-in ones and your own."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.connectors import base
from offline_rl.connectors.base import Augmentation, Connector, Decoder, Target
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import Stage, model_inputs
from offline_rl.core import column_names
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.core.episodes import Episodes
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Array, Space
from offline_rl.data.dataset import Dataset, source_of
from offline_rl.data.opening import from_arrays
from offline_rl.inference.actor import Actor, EnvSpec, zeros
from offline_rl.inference.exporting import is_exportable
from offline_rl.inference.policy_spec import PolicySpec, stats_to_tensors
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.sample_spec import SampleSpec
from offline_rl.loader.step_reader import ArrayStepReader
from offline_rl.models.action_rules import ActionRule
from offline_rl.models.config import Model
from offline_rl.models.networks import NetworkFactory
from offline_rl.seeding import seeded

__all__ = ["check_connector"]

# How much of the data is checked: this many episodes, and this many steps of each.
_EPISODES = 3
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
    source = source_of(data or _default_data())
    try:
        unfitted = build([*before, connector], source.schema.specs, samples=source.example.columns)
        chain = fitting.fitted(unfitted, source)
        restored = [_through_json(item) for item in chain.connectors if item is not None]
        restored_chain = build(restored, source.schema.specs, chain.stats, source.sample.columns)
        # The connector under test is the last, and may have become a stage for each of a
        # column's parts.
        stages = [stage for stage in chain.stages.values() if stage.number == len(chain.connectors)]
        _require(bool(stages), "It does not apply to any column of this data.")
        for index in range(min(_EPISODES, len(source.sample))):
            episode = source.sample.select(slice(index, index + 1))
            arrays = _episode_arrays(chain, episode)
            steps = np.arange(min(_STEPS, episode.steps))
            outputs = _outputs(chain, arrays, steps)
            _check_shapes(chain, outputs)

            restored_arrays = _episode_arrays(restored_chain, episode)
            restored_outputs = _outputs(restored_chain, restored_arrays, steps)
            _require_same(outputs, restored_outputs, "after saving and loading")

            for stage in stages:
                if not isinstance(stage.connector, Decoder | Target):
                    _check_rows_and_inverse(chain, stage, arrays, steps)
            if source.schema.ordered:
                _check_acting(chain, arrays, steps, outputs)
    except UserError as error:
        raise AssertionError(str(error)) from error
    for stage in stages:
        _check_export(chain, stage)


def _default_data() -> Dataset:
    """Three episodes of 1, 11 and 18 steps, with vector observations and actions."""
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(30, 5))
    actions = rng.uniform(-2, 2, (30, 2))
    rewards = 3 * rng.normal(size=30)
    terminated = np.isin(np.arange(30), [0, 11, 29])
    return from_arrays(obs, actions, rewards, terminated=terminated)


def _through_json(connector: Connector) -> Connector:
    """Saves the connector and restores it."""
    saved = json.dumps(base.describe(connector))
    return base.restore(json.loads(saved))


def _episode_arrays(chain: Chain, episode: Episodes) -> EpisodeArrays:
    """The episode's stored columns, with those that the chain's Targets compute beside them."""
    outputs = {f"all/{key}": key for key in [*chain.inputs, *chain.outputs.values()]}
    batch_plan = BatchPlan(dataclasses.replace(chain, outputs=outputs), ["all"], SampleSpec())
    return batch_plan.to_arrays(episode)


def _reader(chain: Chain, arrays: EpisodeArrays, steps: Array) -> ArrayStepReader:
    """A reader at these steps of the one episode in `arrays`."""
    return ArrayStepReader.at(chain, arrays, np.repeat(arrays.entries, len(steps)), steps)


def _outputs(chain: Chain, arrays: EpisodeArrays, steps: Array) -> dict[str, Tensor]:
    """The chain's outputs at these steps, as training computes them. Encoded ones are left out."""
    return {
        name: chain.value(key, _reader(chain, arrays, steps))
        for name, key in chain.outputs.items()
        if not chain.spec(key).encoding
    }


def _check_shapes(chain: Chain, outputs: dict[str, Tensor]) -> None:
    """Checks that real rows give the shapes that were found with dummy rows."""
    for name, values in outputs.items():
        expected = chain.output_specs[name].shape
        _require(
            values.shape[1:] == expected,
            f"'{name}' has shape {list(values.shape[1:])} on real rows, not {list(expected)}.",
        )


def _check_rows_and_inverse(
    chain: Chain, stage: Stage, arrays: EpisodeArrays, steps: Array
) -> None:
    """Checks that rows give the same alone as in a batch, and that any inverse undoes the stage."""
    inputs = chain.stage_inputs(stage, _reader(chain, arrays, steps))
    if isinstance(stage.connector, Augmentation):
        generator = torch.Generator().manual_seed(0)
        inputs.append(torch.rand(len(steps), stage.connector.draws, generator=generator))

    def run_on(rows: slice) -> Tensor:
        # On copies, in case the connector works in place.
        return stage(*(tensor[rows].clone() for tensor in inputs))

    together = run_on(slice(None))
    one_by_one = torch.cat([run_on(slice(row, row + 1)) for row in steps])
    column = stage.connector.writes
    _require_same(
        {column: together},
        {column: one_by_one},
        "when rows come one at a time: it must not mix rows, keep state or draw its own "
        "random numbers",
    )
    if hasattr(stage.connector, "inverse"):
        others = [chain.read(each, _reader(chain, arrays, steps)) for each in stage.inverse_inputs]
        undone = stage.invert(one_by_one, *others)
        _require_same({"action": inputs[0]}, {"action": undone}, "after its inverse")


def _untrained_actor(chain: Chain) -> Actor:
    """An actor with this chain and the smallest possible network."""
    actions = {
        name: Space.of(False, chain.inputs[name].shape, "float32", -1, 1)
        for name in column_names.under("action", chain.inputs)
    }
    model = Model(encoder="mlp", hidden=())
    factory = NetworkFactory(model, model_inputs(chain.output_specs), actions)
    with seeded():
        network = factory.policy()
    policy_spec = PolicySpec.of(
        chain, factory, {"policy": network}, ActionRule(), env_spec=EnvSpec(actions)
    )
    weights = network.state_dict(prefix="networks.policy.")
    return policy_spec.policy(weights | stats_to_tensors(chain.stats))._actor


def _check_acting(
    chain: Chain, arrays: EpisodeArrays, steps: Array, outputs: dict[str, Tensor]
) -> None:
    """Checks that acting gives the model the same `outputs` as training does.

    Acting gets each step only when it comes, so equal values also rule out reading ahead.
    """
    actor = _untrained_actor(chain)
    decoded_keys = {
        stage.connector.column: stage.output
        for stage in chain.stages.values()
        if isinstance(stage.connector, Decoder)
    }

    def logged(name: str, t: int) -> Tensor:
        """A stored column at step `t`, decoded as an environment would give it."""
        key = decoded_keys.get(name, name)
        return chain.value(key, _reader(chain, arrays, np.array([t])))

    state = zeros(actor.state_specs, 1)
    for t in steps.tolist():
        inputs = {}
        for name in actor.input_specs:
            # An actor gets the previous step's reward. At the first step, it must ignore it.
            inputs[name] = logged(name, max(0, t - 1) if name == "reward" else t)
        acting, state = actor.model_inputs(inputs, state)
        training = {name: outputs[name][t : t + 1] for name in acting}
        _require_same(training, acting, f"when acting, at step {t}")
        state = actor.remember({name: logged(name, t) for name in actor.env_spec.actions}, state)


def _check_export(chain: Chain, stage: Stage) -> None:
    """Checks that the stage passes through `torch.export`, if an export would include it."""
    if stage.cpu_only or isinstance(stage.connector, Decoder | Target | Augmentation):
        return
    _require(
        is_exportable(chain.spec, stage, "pt2"),
        f"{stage} does not pass through torch.export. Avoid branching on values and "
        "len(tensor), or set cpu_only = True.",
    )


def _require_same(expected: dict[str, Tensor], actual: dict[str, Tensor], when: str) -> None:
    for name, values in expected.items():
        message = f"'{name}' is different {when}."
        _require(values.shape == actual[name].shape, message)
        is_close = torch.allclose(
            values.double(), actual[name].double(), rtol=1e-4, atol=1e-5, equal_nan=True
        )
        _require(is_close, message)


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise AssertionError(message)
