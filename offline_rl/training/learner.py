"""`Learner`: one update of any algorithm's networks."""

import collections
import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import UpdateContext
from offline_rl.core.errors import UserError
from offline_rl.distributed.group import LearnerGroup
from offline_rl.fast.update import Update, Workload, speed_up
from offline_rl.loader.batch_builder import rank_rows
from offline_rl.loader.collation import Batch
from offline_rl.models.adam import Adam
from offline_rl.models.networks import TargetNetwork, distinct_tensors
from offline_rl.seeding import seeded
from offline_rl.training import devices
from offline_rl.training.task import LearnerTask

# Prefixes in a checkpoint. With `ema`, the first has the averages and the second the raw weights.
_NETWORKS, _TRAINED = "networks.", "trained."


class Learner:
    """One rank's copy of the networks, with their optimisers."""

    def __init__(self, task: LearnerTask, group: LearnerGroup) -> None:
        self.step = task.start.step
        self._task = task
        self._group = group
        self._networks = copy.deepcopy(task.networks).to(group.device)
        self._weights = [each for each in self._networks.parameters() if each.requires_grad]
        self._optimizers = {name: Adam(name, network) for name, network in self._networks.items()}
        modules = self._networks.modules()
        self._targets = [module for module in modules if isinstance(module, TargetNetwork)]
        # With `ema`, these are the acting networks that are saved, evaluated and exported.
        averaged = task.rule.networks if task.settings.ema else ()
        self._averages = {name: TargetNetwork(self._networks[name], 1) for name in averaged}
        self._load(task.start.tensors)
        # Under torchrun, each node has made the user's own encoder for itself.
        group.copy_from_first(self._weights_and_buffers().values())

        self._bf16 = devices.uses_bf16(task.settings.precision, group.device, task.has_pictures)
        self._generator = torch.Generator(group.device)
        self._update = Update(self._backward, self._optimise)
        # A loss may give a term on some updates only, so each has a count of its own.
        self._term_totals: dict[str, Tensor] = {}
        self._term_counts: collections.Counter[str] = collections.Counter()

    @contextlib.contextmanager
    def sped_up(self) -> Iterator[None]:
        """Within the block, updates take the fast paths that suit them, unless `fast` is off."""
        task = self._task
        if not task.settings.fast:
            yield
            return
        workload = Workload(
            networks=self._networks,
            group=self._group,
            batch_size=task.algorithm.batch_size,
            has_sequences=task.batch_plan.sample_spec.seq_len is not None,
            bf16=self._bf16,
            has_user_code=task.has_user_loss_or_model,
            cuda_graphs=task.settings.cuda_graphs,
        )
        plain = self._update
        try:
            with speed_up(plain, workload) as self._update:
                yield
        finally:
            self._update = plain

    @property
    def acting_networks(self) -> dict[str, nn.Module]:
        """The networks by name. With `ema`, those that act are the averaged ones."""
        averaged = {name: average.copy for name, average in self._averages.items()}
        return dict(self._networks.items()) | averaged

    def describe(self) -> dict[str, Any]:
        """How updates are computed, for the run's summary and its `config.json`."""
        return {
            "device": str(self._group.device),
            "precision": "bf16" if self._bf16 else "fp32",
            "fast_paths": list(self._update.fast_paths),
        }

    def seeded(self) -> contextlib.AbstractContextManager[None]:
        """For the next batch and update: seeds torch, which a user's code may draw from."""
        if self._task.batch_plan.is_built_in and not self._task.has_user_loss_or_model:
            return contextlib.nullcontext()
        return seeded(self._seed + 1 + self._group.rank, self._group.device)

    @property
    def lr_factor(self) -> float:
        """What the algorithm's learning rates are multiplied by now."""
        task = self._task
        return task.length.lr_share(self.step) * task.settings.lr_factor(task.algorithm.batch_size)

    def update(self, batch: Batch) -> None:
        terms = self._update.backward(batch, self._context_for(batch))
        self._group.sum_gradients(self._weights)
        self._update.optimise()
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

    def _backward(self, batch: Batch, step: UpdateContext) -> dict[str, Tensor]:
        """Sets each weight's `grad`. Returns this learner's share of each term's global mean."""
        algorithm = self._task.algorithm
        with torch.autocast(self._group.device.type, torch.bfloat16, enabled=self._bf16):
            terms = algorithm.loss(self._networks, batch, step)  # type: ignore[arg-type]
            if not isinstance(terms, dict) or "loss" not in terms:
                raise UserError(
                    f"{type(algorithm).__name__}.loss must return a dict with the key 'loss'."
                )
            shares = {name: step.share(term) for name, term in terms.items()}
        shares["loss"].backward()
        return {name: share.detach() for name, share in shares.items()}

    @torch.no_grad()
    def _optimise(self) -> None:
        """Steps the optimisers, and then moves the target networks and the averages."""
        algorithm = self._task.algorithm
        lr_factor = self.lr_factor
        for name, optimizer in self._optimizers.items():
            lr = algorithm.learning_rate(name) * lr_factor
            optimizer.step(lr, algorithm.weight_decay, algorithm.grad_clip)
        for network in self._targets:
            if (self.step + 1) % network.every == 0:
                network.follow()
        for average in self._averages.values():
            average.rate = 1 - self._ema_decay()
            average.follow()

    @property
    def _seed(self) -> int:
        """This update's seed. It depends on the step, so a resumed run draws the same numbers."""
        return hash((self._task.settings.seed, self.step)) % 2**62

    def _context_for(self, batch: Batch) -> UpdateContext:
        group = self._group
        self._generator.manual_seed(self._seed)
        batch_size = self._task.algorithm.batch_size
        rows = rank_rows(batch_size, group.rank, group.world)
        mask = batch["mask"] if self._task.batch_plan.sample_spec.seq_len else None
        shape = (len(rows),) if mask is None else tuple(mask.shape)
        return UpdateContext(
            group, shape, mask, rows.start, batch_size, self._generator, self.step + 1
        )

    def _ema_decay(self) -> float:
        """Lower at first, so that the random initial weights are soon forgotten."""
        return min(self._task.settings.ema or 0, (1 + self.step) / (10 + self.step))

    @torch.no_grad()
    def _load(self, saved: Mapping[str, Tensor]) -> None:
        for name, tensor in self._tensors().items():
            # A checkpoint without `ema` has one set of weights, which then starts both copies.
            stand_in = saved.get(name.replace(_TRAINED, _NETWORKS, 1), tensor)
            tensor.copy_(saved.get(name, stand_in))

    def _tensors(self) -> dict[str, Tensor]:
        tensors = self._weights_and_buffers()
        for optimizer in self._optimizers.values():
            tensors |= optimizer.tensors
        return tensors

    def _weights_and_buffers(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        # The policy comes first, so that its file has the frozen parts that all networks share.
        networks = {"policy": self.acting_networks["policy"]} | self.acting_networks
        for name, network in networks.items():
            tensors |= network.state_dict(prefix=f"networks.{name}.", keep_vars=True)
        for name in self._averages:
            tensors |= self._networks[name].state_dict(prefix=f"{_TRAINED}{name}.", keep_vars=True)
        return distinct_tensors(tensors)
