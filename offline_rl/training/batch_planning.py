"""The chain and the sampling that an algorithm and a model call for."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

from offline_rl.checkpoints.checkpoint_files import Checkpoint
from offline_rl.connectors import base
from offline_rl.connectors.base import Connector, Stats
from offline_rl.connectors.builtin import defaults
from offline_rl.connectors.builtin.history import StateColumns
from offline_rl.connectors.builtin.returns import DiscountToLastObs, ReturnsToLastObs
from offline_rl.connectors.graph.building import build
from offline_rl.connectors.graph.chain import Chain
from offline_rl.connectors.graph.stage import model_inputs
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.actor import acting_stages
from offline_rl.inference.policy_spec import stats_from
from offline_rl.loader import fitting
from offline_rl.loader.batch_plan import BatchPlan
from offline_rl.loader.samplers import SampleSpec
from offline_rl.models.config import Model
from offline_rl.training.request import RunRequest

_USUAL_SEQ_LEN = 32
_USUAL_COLUMNS = ("obs", "action", "prev_action", "prev_reward", "state_in", "action_mask")


def connectors_for(run_request: RunRequest, dataset_stats: DatasetStats | None) -> list[Connector]:
    specs = run_request.source.schema.specs
    if not isinstance(run_request.connectors, Sequence | None):
        raise UserError(f"connectors must be a list, but is {run_request.connectors!r}.")
    listed = (
        defaults.usual_chain(specs, dataset_stats.ranges if dataset_stats else {})
        if run_request.connectors is None
        else run_request.connectors
    )
    connectors = defaults.with_action_mask([base.as_connector(item) for item in listed], specs)
    for index, connector in enumerate(connectors):
        if isinstance(connector, StateColumns):
            connectors[index] = dataclasses.replace(
                connector, size=run_request.model._state_size or None
            )
        base.describe(connector)
    return connectors


def recipe_for(
    run_request: RunRequest,
    connectors: list[Connector],
    dataset_stats: DatasetStats | None,
    stats: dict[str, Stats] | None,
    block_bytes: int = 0,
) -> BatchPlan:
    """With no `stats`, nothing is fitted."""
    source, name, needs = (
        run_request.source,
        type(run_request.algorithm).__name__,
        run_request.algorithm.needs(),
    )
    asked, gamma = list(needs.get("columns", ())), needs.get("gamma", 0.99)
    written = {c.writes for c in connectors}
    if "reward" in asked and "reward" not in {*source.schema.specs, *written}:
        raise UserError(
            f"{name} needs rewards, and this data has none. Name their column with "
            "--column reward=SOURCE, or train BC, which needs none."
        )
    if needs.get("returns"):
        if not source.schema.ordered:
            raise UserError(
                f"{name} computes returns over whole episodes, but this data is single "
                "transitions with no time order. Train on one-step advantages with --advantage "
                "td (advantage='td')."
            )
        connectors = [*connectors, ReturnsToLastObs(gamma), DiscountToLastObs(gamma)]
        asked += ["returns", "last_discount"]
    make = functools.partial(build, connectors, source.schema.specs, samples=source.sample.columns)
    chain = (
        make() if stats is None else fitting.fitted_chain(connectors, source, stats, block_bytes)
    )
    present = {column_names.root(column) for column in chain.outputs}
    batch_plan = BatchPlan(
        chain,
        [*(c for c in _USUAL_COLUMNS if c in present), *asked],
        _sample_spec(run_request, needs, dataset_stats),
    )
    batch_plan.check(source.schema)
    acting_stages(chain, model_inputs(chain.output_specs))
    _check_state(chain, run_request.model)
    return batch_plan


def _sample_spec(
    run_request: RunRequest, needs: dict[str, Any], dataset_stats: DatasetStats | None
) -> SampleSpec:
    seq_len, burn_in = run_request.settings.seq_len, run_request.settings.burn_in
    longest = int(dataset_stats.table["length"].max()) if dataset_stats else _USUAL_SEQ_LEN
    if run_request.model.memory:
        seq_len = seq_len or min(longest, _USUAL_SEQ_LEN)
        if burn_in is None and longest > seq_len:
            burn_in = seq_len // 2
    bootstraps = bool(
        needs.get("returns") and dataset_stats and not dataset_stats.table["terminated"].all()
    )
    return SampleSpec(
        needs.get("n_step"), needs.get("gamma", 0.99), seq_len, burn_in or 0, last_obs=bootstraps
    )


def _check_state(chain: Chain, model: Model) -> None:
    state = chain.output_specs.get("state_in")
    if state is not None and state.shape != (model._state_size,):
        raise UserError(
            f"The recorded state has shape {list(state.shape)}, but the model's has "
            f"{model._state_size} numbers. Give the model the recorder's memory and memory_size, "
            "or drop recorded=True."
        )


def kept_stats(
    run_request: RunRequest, connectors: list[Connector], resumed: Checkpoint
) -> dict[str, Stats]:
    """Nothing, if the chain or its input has changed. Resuming then reports the change."""
    before, specs = resumed.manifest["policy"], run_request.source.schema.specs
    for name, spec in before["inputs"].items():
        if name not in specs or not (
            specs[name].encoding or list(specs[name].shape) == spec["shape"]
        ):
            return {}
    for old, new in zip(before["connectors"], connectors, strict=False):
        if old and not old["decodes"] and old != base.describe(new) | {"decodes": False}:
            return {}
    return stats_from(resumed.tensors["policy"])
