"""From a model's inputs to one vector of features."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d

from offline_rl.connectors.builtin.observations import channels_last
from offline_rl.core import column_names
from offline_rl.core.errors import UserError
from offline_rl.core.specs import Spaces, Spec
from offline_rl.models.actions import ActionComponent
from offline_rl.models.config import Model

_NATURE = ((32, 8, 4), (64, 4, 2), (64, 3, 1))
_SMALL = ((32, 3, 2, 1), (64, 3, 2, 1), (64, 3, 1, 1))


def as_float(values: Tensor) -> Tensor:
    """Pixels go from 0 to 1."""
    return values / 255 if values.dtype == torch.uint8 and values.ndim == 4 else values.float()


class CNN(nn.Module):
    def __init__(self, spec: Spec, convs: Sequence[Sequence[int]] | None) -> None:
        super().__init__()
        channels, *sides = spec.shape
        self.layers = nn.Sequential()
        for out, kernel, stride, *padding in convs or (_NATURE if min(sides) >= 36 else _SMALL):
            self.layers.append(nn.Conv2d(channels, channels := out, kernel, stride, sum(padding)))
            self.layers.append(nn.ReLU(inplace=True))
            sides = [(side + 2 * sum(padding) - kernel) // stride + 1 for side in sides]
            if min(sides) < 1:
                raise UserError(f"Pictures of {spec} are too small for the convs {convs}.")
        self.layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, pictures: Tensor) -> Tensor:
        first: Any = self.layers[0]
        # Scaling the first weights is the same as scaling the pixels, and they are far fewer.
        weight = first.weight / 255 if pictures.dtype == torch.uint8 else first.weight
        is_bf16 = torch.is_autocast_enabled(pictures.device.type)
        features = channels_last(pictures).to(torch.bfloat16 if is_bf16 else torch.float32)
        features = conv2d(features, weight, first.bias, first.stride, first.padding)
        for layer in list(self.layers)[1:]:
            features = layer(features)
        return features.permute(0, 2, 3, 1).flatten(1)


class Encoder(nn.Module):
    def __init__(self, model: Model, specs: Mapping[str, Spec], actions: Spaces) -> None:
        super().__init__()
        self.specs = dict(specs)
        self.own = copy.deepcopy(model.encoder) if isinstance(model.encoder, nn.Module) else None
        convolves = model.encoder in ("auto", "cnn")
        self.pictures = [
            n for n in column_names.under("obs", specs) if convolves and specs[n].is_image
        ]
        if model.encoder == "cnn" and not self.pictures:
            found = ", ".join(f"'{name}' is {spec}" for name, spec in specs.items())
            raise UserError(f"A CNN needs pictures, [C, H, W], but {found}. Use the model 'mlp'.")
        self.cnns = nn.ModuleList(CNN(specs[name], model.convs) for name in self.pictures)
        self.choices = [
            f"prev_{n}" for n, s in actions.items() if s.discrete and f"prev_{n}" in specs
        ]
        self.one_hots = nn.ModuleList(
            ActionComponent(actions[name.removeprefix("prev_")]) for name in self.choices
        )
        self.width = self._trial().shape[1]

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        features = []
        if self.own is not None:
            obs = {name: as_float(inputs[name]) for name in column_names.under("obs", self.specs)}
            features.append(self.own(column_names.nest("obs", obs)))
        for name, spec in self.specs.items():
            if name in self.pictures:
                features.append(self.cnns[self.pictures.index(name)](inputs[name]))
            elif name in self.choices:
                features.append(self.one_hots[self.choices.index(name)].encode(inputs[name]))  # type: ignore[operator]
            elif self.own is None or column_names.root(name) != "obs":
                features.append(as_float(inputs[name]).reshape(-1, math.prod(spec.shape)))
        return features[0] if len(features) == 1 else torch.cat(features, 1)

    @torch.no_grad()
    def _trial(self) -> Tensor:
        try:
            features: Tensor = self.eval()(stand_ins(self.specs))
            if features.ndim != 2 or len(features) != 2:
                raise ValueError(f"it returned shape {list(features.shape)} for 2 rows")
        except Exception as error:
            shapes = ", ".join(f"'{name}' {list(spec.shape)}" for name, spec in self.specs.items())
            raise UserError(
                f"Your model {type(self.own).__name__} must map a batch of {shapes} to features "
                f"[N, F], but failed: {error}."
            ) from error
        self.train()
        return features


def stand_ins(specs: Mapping[str, Spec]) -> dict[str, Tensor]:
    """Two rows of arbitrary, fixed values."""
    counts = {name: torch.arange(2 * math.prod(spec.shape)) % 7 for name, spec in specs.items()}
    return {n: counts[n].reshape(2, *s.shape).to(getattr(torch, s.dtype)) for n, s in specs.items()}
