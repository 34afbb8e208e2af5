"""`Learner`: one update of any algorithm's networks."""

import collections
import contextlib
import copy
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from offline_rl.algorithms.base import UpdateContext
from offline_rl.core import heap, openmp
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.batching import rank_rows
from offline_rl.loader.collation import Batch
from offline_rl.models.adam import Adam
from offline_rl.models.networks import TargetNetwork
from offline_rl.training.gradients import Gradients
from offline_rl.training.task import LearnerTask

_FINAL_LR_SHARE = 0.02
# Up to this size, waking other threads takes longer than moving a weight.
_SMALL_WEIGHT = 2**16
# In a checkpoint: the policy that acts, and where that is an average, the weights being trained.
_POLICY, _TRAINED = "networks.policy.", "trained.policy."


class Learner:
    """One rank's copy of the networks, with their optimisers."""

    def __init__(self, task: LearnerTask, group: LearnerGroup) -> None:
        self.step = task.start.step
        self._task = task
        self._group = group
        self._networks = copy.deepcopy(task.networks).to(group.device)
        self._optimizers = {name: Adam(name, network) for name, network in self._networks.items()}
        modules = self._networks.modules()
        self._targets = [module for module in modules if isinstance(module, TargetNetwork)]
        # With `ema`, this is the policy that is saved, evaluated and exported.
        self._average = TargetNetwork(self._networks["policy"], 1) if task.settings.ema else None
        self._load(task.start.tensors)
        # Under torchrun, each node has made the user's own encoder for itself.
        group.copy_from_first(self._weights_and_buffers().values())
        if group.device.type == "cpu":
            heap.keep_freed_memory()
        self.bf16 = uses_bf16(task.settings.precision, group.device, task.has_pictures)
        self._gradients = Gradients(task.algorithm, self._networks, self.bf16)
        self._is_small = all(weight.numel() <= _SMALL_WEIGHT for weight in self._gradients.weights)
        # A loss may give a term on some updates only, so each has a count of its own.
        self._term_totals: dict[str, Tensor] = {}
        self._term_counts: collections.Counter[str] = collections.Counter()

    @property
    def lr_factor(self) -> float:
        """What the algorithm's learning rates are multiplied by now."""
        algorithm = self._task.algorithm
        progress = min(1, self.step / algorithm.decay_steps) if algorithm.decay_steps else 0
        decay = 1 - (1 - _FINAL_LR_SHARE) * (1 - math.cos(math.pi * progress)) / 2
        return decay * self._task.settings.lr_factor(algorithm.batch_size)

    def update(self, batch: Batch) -> None:
        terms = self._gradients(batch, self._begin_update(batch))
        self._group.sum_gradients(self._gradients.weights)
        with openmp.one_thread() if self._is_small else contextlib.nullcontext():
            self._move_weights()
        for name, term in terms.items():
            if name not in self._term_totals:
                self._term_totals[name] = torch.zeros_like(term)
            self._term_totals[name] += term
        self._term_counts.update(terms.keys())
        self.step += 1

    def take_metrics(self) -> dict[str, float]:
        """Each term's mean since the last call. Only here does the host wait for the device."""
        totals = torch.stack(list(self._term_totals.values())).tolist()
        shares = {
            name: total / self._term_counts[name]
            for name, total in zip(self._term_totals, totals, strict=True)
        }
        self._term_totals.clear()
        self._term_counts.clear()
        metrics: dict[str, float] = collections.defaultdict(float)
        for learner_shares in self._group.gather(shares):
            for name, share in learner_shares.items():
                metrics[name] += share
        return {**metrics, "lr": self._task.algorithm.lr * self.lr_factor}

    def snapshot(self) -> dict[str, Tensor]:
        """Contiguous CPU copies of the weights and of the optimisers' state."""
        tensors = self._tensors().items()
        return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors}

    @torch.no_grad()
    def _move_weights(self) -> None:
        algorithm = self._task.algorithm
        lr_factor = self.lr_factor
        for name, optimizer in self._optimizers.items():
            lr = algorithm.learning_rate(name) * lr_factor
            optimizer.step(lr, algorithm.weight_decay, algorithm.grad_clip)
        for network in self._targets:
            if (self.step + 1) % network.every == 0:
                network.follow()
        if self._average:
            self._average.rate = 1 - self._ema_decay()
            self._average.follow()

    def _begin_update(self, batch: Batch) -> UpdateContext:
        """Seeds torch from the step, so that a resumed run draws the same numbers."""
        group = self._group
        seed = hash((self._task.settings.seed, self.step)) % 2**62
        dropout_seed = seed + 1 + group.rank
        if group.device.type == "cuda":
            torch.cuda.manual_seed(dropout_seed)
        else:
            torch.default_generator.manual_seed(dropout_seed)
        batch_size = self._task.algorithm.batch_size
        rows = rank_rows(batch_size, group.rank, group.world)
        mask = batch["mask"] if self._task.batch_plan.sample_spec.seq_len else None
        shape = (len(rows),) if mask is None else tuple(mask.shape)
        return UpdateContext(group, shape, mask, rows.start, batch_size, seed, self.step + 1)

    def _ema_decay(self) -> float:
        """Lower at first, so that the random initial weights are soon forgotten."""
        return min(self._task.settings.ema or 0, (1 + self.step) / (10 + self.step))

    @torch.no_grad()
    def _load(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            # A run that was not averaged until now has one policy to start both from.
            stand_in = saved.get(name.replace(_TRAINED, _POLICY), tensor)
            tensor.copy_(saved.get(name, stand_in))

    def _tensors(self) -> dict[str, Tensor]:
        tensors = self._weights_and_buffers()
        for optimizer in self._optimizers.values():
            tensors |= optimizer.tensors
        return tensors

    def _weights_and_buffers(self) -> dict[str, Tensor]:
        tensors = dict(self._networks.state_dict(prefix="networks."))
        if self._average:
            tensors |= self._networks["policy"].state_dict(prefix=_TRAINED)
            tensors |= self._average.copy.state_dict(prefix=_POLICY)
        return tensors


def uses_bf16(precision: str, device: torch.device, has_pictures: bool) -> bool:
    """By default for pictures only, since it would round vector observations to 8 bits."""
    if precision != "auto" or not has_pictures:
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
