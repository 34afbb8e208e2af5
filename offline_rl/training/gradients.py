"""`Gradients`: an algorithm's loss and its backward pass, by the fastest way that is safe."""

import dataclasses
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, UpdateContext
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.loader.collation import Batch, nested
from offline_rl.models import sparse
from offline_rl.models.encoders import Encoder
from offline_rl.training.capture import Capture, Escapes

# A very short run would not repay loading the sparse products. As those round differently from
# torch's, they begin at a fixed update, which keeps resuming exact.
_PLAIN_UPDATES = 20
# A capture keeps every tensor of its update, and saves nothing that a large batch would notice.
_LARGEST_CAPTURED_BATCH = 4096
_MOST_CAPTURES = 4
Terms = dict[str, Tensor]


@dataclasses.dataclass
class _CapturedUpdate:
    capture: Capture
    # What it read and what it wrote, which each replay reads and writes again.
    batch: Mapping[str, Tensor]
    context: UpdateContext
    terms: Terms
    gradients: list[Tensor | None]


class Gradients:
    """Given a batch, it sets each weight's `grad`, and returns this learner's share of terms."""

    def __init__(self, algorithm: Algorithm, networks: nn.ModuleDict, bf16: bool) -> None:
        self._algorithm = algorithm
        self._networks = networks
        self._bf16 = bf16
        self.weights = [weight for weight in networks.parameters() if weight.requires_grad]
        self._captured: list[_CapturedUpdate] = []
        self._may_capture = not bf16 and _is_replayable(algorithm, networks)

    def __call__(self, batch: Batch, context: UpdateContext) -> Terms:
        if context._number <= _PLAIN_UPDATES:
            return self._compute(batch, context)
        for update in self._captured:
            if update.context._would_branch_alike(context):
                return self._replay(update, batch, context)
        group = context.group
        is_alone_on_cpu = group.device.type == "cpu" and not group.connected
        if self._may_capture and is_alone_on_cpu and context.mask is None:
            return self._capture(batch, context)
        with sparse.enabled():
            return self._compute(batch, context)

    def _compute(self, batch: Batch, context: UpdateContext) -> Terms:
        with torch.autocast(context.group.device.type, torch.bfloat16, enabled=self._bf16):
            terms = self._algorithm.loss(self._networks, batch, context)  # type: ignore[arg-type]
            if not isinstance(terms, dict) or "loss" not in terms:
                raise UserError(
                    f"{type(self._algorithm).__name__}.loss must return a dict with the key 'loss'."
                )
            shares = {name: context.share(term) for name, term in terms.items()}
        shares["loss"].backward()
        return {name: share.detach() for name, share in shares.items()}

    def _capture(self, batch: Batch, context: UpdateContext) -> Terms:
        own = {name: values.clone() for name, values in column_names.flatten("", batch).items()}
        with Capture() as capture, Escapes(capture), sparse.enabled(capture.calls):
            terms = self._compute(nested(dict(own)), context)
        if capture.is_replayable:
            gradients = [weight.grad for weight in self.weights]
            self._captured.append(_CapturedUpdate(capture, own, context, terms, gradients))
        self._may_capture = capture.is_replayable and len(self._captured) < _MOST_CAPTURES
        return terms

    def _replay(self, update: _CapturedUpdate, batch: Batch, context: UpdateContext) -> Terms:
        for name, values in column_names.flatten("", batch).items():
            update.batch[name].copy_(values)
        update.context._reseed(context.seed)
        update.capture.replay()
        for weight, gradient in zip(self.weights, update.gradients, strict=True):
            weight.grad = gradient
        return update.terms


def _is_replayable(algorithm: Algorithm, networks: nn.Module) -> bool:
    """A subclass may have changed anything, so it has to say so again."""
    if (
        not vars(type(algorithm)).get("replayable")
        or algorithm.batch_size > _LARGEST_CAPTURED_BATCH
    ):
        return False
    encoders = [module for module in networks.modules() if isinstance(module, Encoder)]
    return not any(encoder.own is not None or encoder.pictures for encoder in encoders)
