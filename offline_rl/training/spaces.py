"""Settles the action space, between what the data shows and what the environment declares."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import torch

from offline_rl.connectors.graph.chain import Chain
from offline_rl.core import column_names
from offline_rl.core.errors import DataError, UserError, warn
from offline_rl.core.specs import Space, Spaces, Spec, squeezed
from offline_rl.data.stats import DatasetStats
from offline_rl.inference.actor import EnvSpec


def expected_in_data(declared: Spaces, normalized: bool) -> Spaces:
    """The spaces that the logged actions should lie in."""
    actions = {name: declared[name] for name in column_names.under("action", declared)}
    if not normalized:
        return actions
    continuous = [space for space in actions.values() if not space.discrete]
    if not continuous or not all(np.isfinite(space.bounds).all() for space in continuous):
        raise UserError(
            "--action-scale normalized stretches [-1, 1] over the environment's bounds, so it "
            "needs an --env (env=) with bounded continuous actions."
        )
    return {
        n: s if s.discrete else dataclasses.replace(s, low=(-1,), high=(1,))
        for n, s in actions.items()
    }


def check_shapes(declared: Spaces, specs: Mapping[str, Spec], group: str) -> None:
    """The data may lack parts of the observation. Everything else has to agree."""
    ours, theirs = column_names.under(group, specs), column_names.under(group, declared)
    if (
        group == "obs"
        and ours == ["obs"]
        and specs["obs"].shape == (len(theirs),)
        and "obs/0" in theirs
    ):
        return
    same_parts = set(ours) == set(theirs) if group == "action" else set(ours) <= set(theirs)
    if not same_parts or any(squeezed(specs[n].shape) != squeezed(declared[n].shape) for n in ours):
        found = ", ".join(f"'{name}' {list(specs[name].shape)}" for name in ours)
        wanted = ", ".join(f"'{name}' {list(declared[name].shape)}" for name in theirs)
        raise UserError(
            f"The data has {found}, but the environment has {wanted}. Check --env (env=)."
        )


def of_data(
    chain: Chain, dataset_stats: DatasetStats, expected: Spaces, normalized: bool
) -> Spaces:
    """Discrete parts are as declared. Continuous ones span the data, within what is declared."""
    spaces = {}
    for name in sorted(column_names.under("action", chain.inputs), key=column_names.natural_key):
        spec, declared = chain.inputs[name], expected.get(name)
        if declared is None:
            spaces[name] = dataset_stats.inferred_space(name, spec.shape, spec.dtype)
        elif declared.discrete:
            if name in dataset_stats.outside:
                raise DataError(
                    f"{dataset_stats.outside[name]} Check --env (env=), or repair the data."
                )
            spaces[name] = dataclasses.replace(declared, shape=spec.shape)
        else:
            low, high, _ = dataset_stats.ranges[name]
            spaces[name] = Space.of(
                False, spec.shape, "float32", *np.clip([low, high], *declared.bounds)
            )
            if name in dataset_stats.outside:
                warn(f"{dataset_stats.outside[name]} Such actions are clipped to it.")
            elif not normalized:
                _warn_if_normalized(spaces[name], declared)
    if "action_mask" in chain.outputs:
        _fit_mask(spaces, chain.output_specs["action_mask"], bool(expected))
    return spaces


def _warn_if_normalized(used: Space, declared: Space) -> None:
    reach, limit = np.abs(used.bounds).max(), np.abs(declared.bounds).max()
    if 0.9 <= reach <= 1 + 1e-6 and 1.2 < limit < np.inf:
        warn(
            f"The data's actions fill only ±1 of the environment's ±{limit:g}. If they were logged "
            "before rescaling, as RLlib does, train with --action-scale normalized (action_scale=)."
        )


def _fit_mask(spaces: Spaces, mask: Spec, declared: bool) -> None:
    choices = sum(int((s.bounds[1] - s.bounds[0] + 1).sum()) for s in spaces.values() if s.discrete)
    only = spaces.get("action")
    if (
        len(mask.shape) == 1
        and only
        and only.discrete
        and only.size == 1
        and not declared
        and choices <= mask.shape[0]
    ):
        # The data need not take every action, but the mask counts them all.
        spaces["action"] = dataclasses.replace(only, high=(only.low[0] + mask.shape[0] - 1,))
    elif mask.shape != (choices,):
        raise UserError(
            f"The action mask has shape {list(mask.shape)}, but there are {choices} discrete "
            "choices."
        )


def of_model(chain: Chain, data: Spaces) -> Spaces:
    """The data's spaces, after the connectors that change actions."""
    spaces = dict(data)
    for name, space in data.items():
        if stages := chain.inverses(name):
            ends = torch.from_numpy(
                np.reshape(space.bounds, (2, *space.shape)).astype(chain.inputs[name].dtype)
            )
            for stage in reversed(stages):
                ends = stage(ends)
            spec = stages[0].spec
            spaces[name] = Space.of(
                not spec.is_float,
                spec.shape,
                spec.dtype,
                ends.amin(0).numpy(),
                ends.amax(0).numpy(),
            )
    return spaces


def env_spec(
    declared: Spaces, data: Spaces, inputs: Mapping[str, Spec], normalized: bool
) -> EnvSpec:
    observed = [name for name in column_names.under("obs", declared) if name in inputs]
    observations = {name: Spec(declared[name].shape, declared[name].dtype) for name in observed}
    return EnvSpec(
        {name: declared.get(name, space) for name, space in data.items()}, observations, normalized
    )
