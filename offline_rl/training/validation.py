"""Measures how well a policy fits the held-out episodes."""

import collections
import itertools

import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Networks, UpdateContext
from offline_rl.core import serialization
from offline_rl.core.episode_arrays import EpisodeArrays
from offline_rl.distributed.group import LearnerGroup
from offline_rl.inference.actor import Actor
from offline_rl.inference.policy import Policy
from offline_rl.loader.collation import Batch
from offline_rl.loader.loader import Loader
from offline_rl.loader.stores.resident import ResidentStore
from offline_rl.models.distributions import chunk_mean
from offline_rl.models.networks import evaluating
from offline_rl.training.task import LearnerTask

_STEPS_IN_BATCH, _BATCHES = 256, 16
_LARGEST_BATCH_BYTES = 2**23


@torch.no_grad()
def validate(
    policy: Policy, held_out: EpisodeArrays, task: LearnerTask, networks: Networks
) -> dict[str, float]:
    """Computes `val_nll`, and `val_accuracy` or `val_mse`, on fixed steps with no augmentation.

    A policy with no density has only `val_mse`, of its actions. A built-in algorithm that uses
    rewards adds `val_error`, its loss's term `error`, by which overfitting is detected.
    """
    plan = task.batch_plan
    seq_len = plan.sample_spec.seq_len
    device = policy._actor.device
    store = ResidentStore(held_out, plan.sample_spec, device)
    if not store.samples_per_pass():
        return {}
    batch_size = max(1, _STEPS_IN_BATCH // (seq_len or 1))
    batches = _BATCHES
    while batch_size % 2 == 0 and batch_size * plan.sample_bytes > _LARGEST_BATCH_BYTES:
        batch_size //= 2
        batches *= 2
    loader = Loader(store, plan, batch_size, seed=0, passes=1, device=device, augment=False)
    generator = torch.Generator().manual_seed(0)
    per_step = collections.defaultdict(list)
    for batch in itertools.islice(loader, batches):
        terms = _terms(policy._actor, batch, generator)
        if task.algorithm._improves and serialization.is_ours(type(task.algorithm)):
            terms |= _algorithm_s_error(task.algorithm, networks, batch, next(iter(terms.values())))
        for name, values in terms.items():
            per_step[f"val_{name}"].append(values[batch["mask"]] if seq_len else values)
    return {name: float(torch.cat(values).mean()) for name, values in per_step.items()}


def _terms(actor: Actor, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
    distribution = actor.network(batch)
    logged = batch["action"]
    head = actor.network.head
    if head.has_density:
        return {"nll": -distribution.log_prob(logged), **distribution.agreement(logged)}
    if head.noise_shape is None:
        return dict(distribution.agreement(logged))
    noise = torch.randn(distribution.encode(logged).shape, generator=generator)
    mse = head.actions.squared_error(distribution.sample(noise.to(actor.device)), logged)
    return {"mse": chunk_mean(mse, batch["chunk_mask"]) if actor.chain.chunk else mse}


def _algorithm_s_error(
    algorithm: Algorithm, networks: Networks, batch: Batch, like: Tensor
) -> dict[str, Tensor]:
    """The term `error` of its loss, if it has one. `like` has the shape and device of a term."""
    generator = torch.Generator(like.device).manual_seed(0)
    group = LearnerGroup(like.device)
    # At update 0, `step.every` is always true, so the loss includes its delayed terms.
    step = UpdateContext(group, tuple(like.shape), batch.get("mask"), generator=generator, number=0)
    with evaluating(networks.values()):
        terms = algorithm.loss(networks, batch, step)
    return {"error": terms["error"]} if "error" in terms else {}
