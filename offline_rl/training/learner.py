"""One update of any algorithm's networks."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, UpdateContext
from offline_rl.core import heap
from offline_rl.core.errors import UserError
from offline_rl.distributed.group import LearnerGroup
from offline_rl.loader.collation import FlatBatch, nested
from offline_rl.loader.stores.resident import share_of
from offline_rl.models.networks import TargetNetwork
from offline_rl.training.adam import Adam
from offline_rl.training.task import LearnerTask

_FINAL_LR_SHARE = 0.02


class _Objective(nn.Module):
    """The whole loss as one module's forward pass, which is what DDP needs."""

    def __init__(self, algorithm: Algorithm, networks: nn.ModuleDict) -> None:
        super().__init__()
        self.algorithm, self.networks = algorithm, networks

    def forward(self, batch: FlatBatch, step: UpdateContext) -> tuple[Tensor, dict[str, Tensor]]:
        terms = self.algorithm.loss(self.networks, nested(batch), step)  # type: ignore[arg-type]
        if not isinstance(terms, dict) or "loss" not in terms:
            raise UserError(
                f"{type(self.algorithm).__name__}.loss must return a dict with the key 'loss'."
            )
        shares = {name: step.share(term) for name, term in terms.items()}
        return shares["loss"], {name: share.detach() for name, share in shares.items()}


class Learner:
    def __init__(self, task: LearnerTask, group: LearnerGroup) -> None:
        self.step, self._task, self._group = task.start.step, task, group
        self._networks = copy.deepcopy(task.networks).to(group.device)
        self._optimizers = {name: Adam(name, network) for name, network in self._networks.items()}
        self._lagged = [
            module for module in self._networks.modules() if isinstance(module, TargetNetwork)
        ]
        with torch.no_grad():
            for name, tensor in self._tensors().items():
                tensor.copy_(task.start.tensors.get(name, tensor))
        self._objective: nn.Module = _Objective(task.algorithm, self._networks)
        if group.connected:
            self._objective = nn.parallel.DistributedDataParallel(
                self._objective, broadcast_buffers=False, static_graph=True
            )
        if group.device.type == "cpu":
            heap.keep_freed_memory()
        self.bf16 = uses_bf16(task.settings.precision, group.device, task.has_pictures)
        self._totals: dict[str, Tensor] = {}
        self._summed = 0

    @property
    def lr_factor(self) -> float:
        algorithm = self._task.algorithm
        done = min(1, self.step / algorithm.decay_steps) if algorithm.decay_steps else 0
        decay = 1 - (1 - _FINAL_LR_SHARE) * (1 - math.cos(math.pi * done)) / 2
        return decay * self._task.settings.lr_factor(algorithm.batch_size)

    def update(self, batch: FlatBatch) -> None:
        algorithm, group = self._task.algorithm, self._group
        seed = hash((self._task.settings.seed, self.step)) % 2**62
        # For dropout. The seeds follow from the step, so a resumed run draws the same numbers.
        cuda = group.device.type == "cuda"
        (torch.cuda.manual_seed if cuda else torch.default_generator.manual_seed)(
            seed + 1 + group.rank
        )
        start, stop = share_of(algorithm.batch_size, group.rank, group.world)
        mask = batch["mask"] if self._task.batch_plan.sample_spec.seq_len else None
        step = UpdateContext(
            group,
            (stop - start,) if mask is None else tuple(mask.shape),
            mask,
            start,
            algorithm.batch_size,
            seed,
        )
        with torch.autocast(group.device.type, torch.bfloat16, enabled=self.bf16):
            loss, terms = self._objective(batch, step)
        # DDP averages the gradients, and the learners' shares must be added.
        (loss * group.world if group.world > 1 else loss).backward()
        for name, optimizer in self._optimizers.items():
            optimizer.step(
                algorithm.learning_rate(name) * self.lr_factor,
                algorithm.weight_decay,
                algorithm.grad_clip,
            )
        for network in self._lagged:
            network.follow()
        self._totals = {name: term + self._totals.get(name, 0) for name, term in terms.items()}
        self.step, self._summed = self.step + 1, self._summed + 1

    def take_metrics(self) -> dict[str, float]:
        """The means since the last call. Only here does the host wait for the device."""
        if not self._summed:
            return {}
        means = self._group.sum(torch.stack(list(self._totals.values()))) / self._summed
        metrics = dict(zip(self._totals, means.tolist(), strict=True))
        self._totals, self._summed = {}, 0
        return metrics

    def snapshot(self) -> dict[str, Tensor]:
        layout: Any = torch.contiguous_format
        return {
            n: t.to("cpu", copy=True).contiguous(memory_format=layout)
            for n, t in self._tensors().items()
        }

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict(self._networks.state_dict(prefix="networks."))
        for optimizer in self._optimizers.values():
            tensors |= optimizer.tensors
        return tensors


def uses_bf16(precision: str, device: torch.device, has_pictures: bool) -> bool:
    """By default for pictures only, since it would round vector observations to 8 bits."""
    if precision != "auto" or not has_pictures:
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
