"""Encoders, which turn a model's inputs into one feature vector for each step."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models import freezing
from offline_rl.models.actions import ActionComponent
from offline_rl.models.cnn import CNN
from offline_rl.models.config import Model


def as_float(values: Tensor) -> Tensor:
    """Converts to floats. Pictures of uint8 are scaled to [0, 1]."""
    is_pixels = values.dtype == torch.uint8 and values.ndim == 4
    return values / 255 if is_pixels else values.float()


class Encoder(nn.Module):
    """Encodes each of the model's inputs, and concatenates the results to `[N, width]`.

    Pictures go through a CNN each, discrete previous actions become one-hot, and the rest is
    flattened. A user's encoder, `own`, takes all the observations instead.
    """

    def __init__(self, model: Model, specs: Mapping[str, Spec], actions: Spaces) -> None:
        super().__init__()
        self.specs = dict(specs)
        self.own: nn.Module | None = None
        self._frozen: list[str] = []
        if isinstance(model.encoder, nn.Module):
            self._frozen = freezing.frozen_modules(model.encoder)
            self.own = freezing.copy_sharing(model.encoder, [model.encoder])

        roots = dict.fromkeys(map(column_names.root, specs))
        # A condition, such as `goal_obs`, is encoded in the same way as `obs`.
        self.conditions = [root for root in roots if root.endswith("_obs")]
        self._observations = ["obs", *self.conditions]

        # The names of the inputs that `cnns` encode, in the same order.
        self.pictures: list[str] = []
        if model.encoder in ("auto", "cnn"):
            observations = [name for name in specs if column_names.root(name) in self._observations]
            self.pictures = [name for name in observations if specs[name].is_image]
        if model.encoder == "cnn" and not self.pictures:
            inputs = ", ".join(f"'{name}' is {spec}" for name, spec in specs.items())
            raise UserError(f"A CNN needs pictures, [C, H, W], but {inputs}. Use the model 'mlp'.")
        self.cnns = nn.ModuleList(CNN(specs[name], model.convs) for name in self.pictures)

        # The names of the inputs that `one_hots` encode, in the same order.
        self.choices: list[str] = []
        self.one_hots = nn.ModuleList()
        for name, space in actions.items():
            if space.discrete and f"prev_{name}" in specs:
                self.choices.append(f"prev_{name}")
                self.one_hots.append(ActionComponent(space))

        # Maps each vector of a condition to its observation, as `goal_obs/x` to `obs/x`. Their
        # absolute difference is a further feature, since an MLP is slow to learn it.
        self._compared = {
            name: name.replace(column_names.root(name), "obs", 1)
            for name in specs
            if column_names.root(name) in self.conditions and name not in self.pictures
            if self.own is None
        }

        self.width = self._measure_width()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.own is not None:
            for name in self._frozen:
                self.own.get_submodule(name).eval()
        return self

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        features = []
        if self.own is not None:
            obs = {name: inputs[name] for name in column_names.under("obs", self.specs)}
            for root in self._observations:
                # A condition may have only some of the observation's parts.
                prefix = root.removesuffix("obs")
                parts = {name: as_float(inputs.get(prefix + name, obs[name])) for name in obs}
                features.append(self.own(column_names.nest("obs", parts)))
        for name, spec in self.specs.items():
            if name in self.pictures:
                cnn = self.cnns[self.pictures.index(name)]
                features.append(cnn(inputs[name]))
            elif name in self.choices:
                component: Any = self.one_hots[self.choices.index(name)]
                features.append(component.encode(inputs[name]))
            elif self.own is None or column_names.root(name) not in self._observations:
                features.append(as_float(inputs[name]).reshape(-1, math.prod(spec.shape)))
        for name, observed in self._compared.items():
            gap = (as_float(inputs[name]) - as_float(inputs[observed])).abs()
            features.append(gap.reshape(-1, math.prod(self.specs[name].shape)))
        return features[0] if len(features) == 1 else torch.cat(features, 1)

    @torch.no_grad()
    def _measure_width(self) -> int:
        """Finds the number of features by encoding dummy inputs, which also checks `own`."""
        try:
            self.eval()
            features: Tensor = self(dummy_inputs(self.specs))
            if features.ndim != 2 or len(features) != 2:
                raise ValueError(f"it returned shape {list(features.shape)} for 2 rows")
        except Exception as error:
            shapes = ", ".join(f"'{name}' {list(spec.shape)}" for name, spec in self.specs.items())
            raise UserError(
                f"Your model {type(self.own).__name__} must map a batch of {shapes} to features "
                f"[N, F], but failed: {error}."
            ) from error
        self.train()
        return features.shape[1]


def dummy_inputs(specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """A batch of two rows, with arbitrary but fixed values."""
    inputs = {}
    for name, spec in specs.items():
        values = torch.arange(2 * math.prod(spec.shape)) % 7
        inputs[name] = values.reshape(2, *spec.shape).to(getattr(torch, spec.dtype))
    return inputs


def own_encoders(networks: nn.Module) -> list[nn.Module]:
    """Each network's copy of the user's encoder."""
    encoders = [each for each in networks.modules() if isinstance(each, Encoder)]
    return [each.own for each in encoders if each.own is not None]
