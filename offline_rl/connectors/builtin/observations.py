"""Built-in connectors for observations."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import functional

from offline_rl.connectors.base import Connector, Decoder, Fitted, Stats, merge_ranges
from offline_rl.core import images
from offline_rl.core.errors import require_choice, require_positive
from offline_rl.core.specs import Array, Spec

# Frames differ from their mean in few pixels, so a small divisor keeps those visible.
_PIXEL_SCALE = 32.0
MOST_CATEGORIES = 1024
# Added before truncating to an integer. Many resized pixels end in exactly .5, and with 0.5 each
# runtime's floating-point error would decide which way they round.
_ROUNDING = 0.501
_FEWEST_ROWS_FOR_KERNEL, _FEWEST_BYTES_FOR_KERNEL = 32, 2**19


def _are_frames(obs: Tensor) -> bool:
    """Whether this is a batch of uint8 pictures, `[N, C, H, W]`."""
    return obs.dtype == torch.uint8 and obs.ndim == 4


def _suits_kernels(pictures: Tensor) -> bool:
    """Whether this is a CPU batch of uint8 pictures, large enough to be worth a Numba kernel."""
    # An export traces with fake tensors, which are a subclass.
    if type(pictures) is not Tensor or not pictures.is_cpu or not _are_frames(pictures):
        return False
    return len(pictures) >= _FEWEST_ROWS_FOR_KERNEL or pictures.numel() >= _FEWEST_BYTES_FOR_KERNEL


def channels_last(pictures: Tensor) -> Tensor:
    """Returns `[N, C, H, W]` pictures in the memory order that convolutions are fastest in.

    The conversion is cheapest while they are still uint8.
    """
    if pictures.stride(1) == 1:
        return pictures
    # On a CPU this is about twice as fast as `contiguous(memory_format=...)`.
    return torch.stack(pictures.unbind(1), -1).permute(0, 3, 1, 2)


@dataclasses.dataclass(frozen=True)
class DecodePNG(Decoder):
    """Decodes PNG and JPEG frames. A column that already holds arrays is left as it is."""

    def _decode(self, column: pa.Array, spec: Spec) -> Array:
        if spec.encoding != "image":
            raise ValueError("the column holds neither PNG nor JPEG images; write a Decoder for it")
        return images.decode(column, spec)

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.encoding in ("image", "bytes")


@dataclasses.dataclass(frozen=True)
class ChannelsFirst(Connector):
    """Turns `[H, W]` or `[H, W, C]` pictures into `[C, H, W]`.

    The chain adds this itself, so that every later stage sees pictures that way.
    """

    def __call__(self, pictures: Tensor) -> Tensor:
        return pictures[:, None] if pictures.ndim == 3 else pictures.permute(0, 3, 1, 2)


@dataclasses.dataclass(frozen=True)
class FrameStack(Connector):
    """Joins the last `frames` observations along their first axis, oldest first.

    Steps before the episode's start are `zeros`, or repeat its `first` observation.
    """

    frames: int = 4
    pad: str = dataclasses.field(default="zeros", kw_only=True)

    def __post_init__(self) -> None:
        require_positive(frames=self.frames)
        require_choice("pad", self.pad, "zeros", "first")

    @property
    def _repeats_first(self) -> bool:
        return self.pad == "first"

    @property
    def offsets(self) -> range:
        return range(1 - self.frames, 1)

    def __call__(self, history: Tensor) -> Tensor:
        return history.flatten(1, 2) if history.ndim > 2 else history


@dataclasses.dataclass(frozen=True)
class Resize(Connector):
    """Bilinear resizing of `[C, H, W]` pictures, which keep their type.

    With `antialias`, every input pixel contributes to the output, so thin lines cannot vanish.
    """

    height: int
    width: int | None = None
    antialias: bool = dataclasses.field(default=True, kw_only=True)

    def __post_init__(self) -> None:
        require_positive(height=self.height, width=self.width)

    def __call__(self, pictures: Tensor) -> Tensor:
        if pictures.ndim != 4:
            raise ValueError("it needs pictures, [C, H, W]")
        size = (self.height, self.width or self.height)
        if _suits_kernels(pictures):
            from offline_rl.kernels import resize

            rows = _taps(pictures.shape[2], size[0], self.antialias)
            columns = _taps(pictures.shape[3], size[1], self.antialias)
            return torch.from_numpy(resize.resized(pictures.numpy(), rows, columns, _ROUNDING))
        resized = _bilinear(pictures.float(), size, self.antialias)
        if pictures.is_floating_point():
            return resized
        return (resized + _ROUNDING).to(pictures.dtype)

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_image

    def _label(self) -> str:
        # Prepared shards store this label, and there a Resize that does not mention `antialias`
        # means False. So True is always written, and False never.
        label = super()._label()
        if self.antialias:
            return f"{label[:-1]}, antialias=True)"
        return label.replace(", antialias=False", "")


def _bilinear(pictures: Tensor, size: tuple[int, int], antialias: bool) -> Tensor:
    return functional.interpolate(pictures, size, mode="bilinear", antialias=antialias)


@functools.lru_cache(maxsize=32)
def _taps(old: int, new: int, antialias: bool) -> Any:
    """torch's interpolation weights for one axis, found by resizing an identity matrix."""
    from offline_rl.kernels.resize import Taps

    return Taps.of(_bilinear(torch.eye(old)[None, None], (old, new), antialias)[0, 0].numpy())


@dataclasses.dataclass(frozen=True)
class NormalizeObs(Fitted):
    """Gives each feature zero mean and unit variance.

    Frames have the mean frame subtracted, and are divided by 32.
    """

    def summarise(self, obs: Tensor) -> Stats:
        count = torch.tensor(len(obs), dtype=torch.float64)
        if _suits_kernels(obs):
            from offline_rl.kernels import normalize

            total = normalize.total(obs.numpy()).astype(np.float64)
            return {"count": count, "mean": torch.from_numpy(total) / count}
        if _are_frames(obs):
            return {"count": count, "mean": obs.sum(0, dtype=torch.float64) / count}
        variance, mean = torch.var_mean(obs.double(), 0, correction=0)
        return {"count": count, "mean": mean, "variance": variance}

    def merge(self, left: Stats, right: Stats) -> Stats:
        # Chan et al.'s pairwise update, which stays exact where the mean dwarfs the spread.
        count = left["count"] + right["count"]
        share = right["count"] / count
        gap = right["mean"] - left["mean"]
        merged = {"count": count, "mean": left["mean"] + share * gap}
        if "variance" in left:
            within = torch.lerp(left["variance"], right["variance"], share)
            merged["variance"] = within + share * (1 - share) * gap**2
        return merged

    def finish(self, summary: Stats) -> Stats:
        mean = summary["mean"]
        if "variance" not in summary:
            return {"mean": mean.float(), "std": torch.tensor(_PIXEL_SCALE)}
        std = summary["variance"].sqrt()
        varies = std > 1e-7 * mean.abs() + 1e-30
        return {"mean": mean.float(), "std": torch.where(varies, std, 1).float()}

    def __call__(self, obs: Tensor, *, mean: Tensor, std: Tensor) -> Tensor:
        # The kernel takes the usual Atari input: four stacked grey frames, and a scalar `std`.
        if _suits_kernels(obs) and obs.shape[1] == 4 and obs.stride(1) > 1 and not std.ndim:
            from offline_rl.kernels import normalize

            out = torch.empty(len(obs), *obs.shape[2:], 4, dtype=torch.float32)
            normalize.channels_last(obs.numpy(), mean.numpy(), float(std), out.numpy())
            return out.permute(0, 3, 1, 2)
        if _are_frames(obs):
            obs = channels_last(obs)
            mean = channels_last(mean[None])
        return obs.to(torch.float32, copy=True).sub_(mean).div_(std)


@dataclasses.dataclass(frozen=True)
class FourierFeatures(Connector):
    """Adds the sine and the cosine of each feature times each of `frequencies`.

    An MLP is slow to learn what changes within a small part of a feature's range, such as where a
    wall begins (Tancik et al. 2020). Put it after `NormalizeObs`.
    """

    frequencies: tuple[float, ...] = (2, 4, 8, 16)

    def __call__(self, obs: Tensor) -> Tensor:
        features = obs.float().reshape(obs.shape[0], -1)
        angles = torch.cat([frequency * features for frequency in self.frequencies], 1)
        return torch.cat([features, angles.sin(), angles.cos()], 1)

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_float and not spec.is_image and super()._suits(name, spec)


@dataclasses.dataclass(frozen=True)
class OneHot(Fitted):
    """One feature for each whole number in the data's range. Others give all zeros."""

    def summarise(self, obs: Tensor) -> Stats:
        return {"low": obs.min().long(), "high": obs.max().long()}

    def merge(self, left: Stats, right: Stats) -> Stats:
        return merge_ranges(left, right)

    def finish(self, summary: Stats) -> Stats:
        low = int(summary["low"])
        high = int(summary["high"])
        if high - low >= MOST_CATEGORIES:
            raise ValueError(f"{low} to {high} is over {MOST_CATEGORIES} values; use NormalizeObs")
        return {"values": torch.arange(low, high + 1)}

    def __call__(self, obs: Tensor, *, values: Tensor) -> Tensor:
        return (obs[..., None] == values).flatten(1).float()

    def _suits(self, name: str, spec: Spec) -> bool:
        return not spec.is_float and not spec.is_image and super()._suits(name, spec)


@dataclasses.dataclass(frozen=True)
class OneHotAndNumber(OneHot):
    """`OneHot` plus the scaled value, for a scalar integer that may be a quantity, not a class."""

    def __call__(self, obs: Tensor, *, values: Tensor) -> Tensor:
        # Scaled to [-4, 4], so that the network learns mostly from this input, which generalises
        # across neighbouring values as the one-hot ones do not.
        number = 8 * (obs.float() - values.float().mean()) / values.shape[0]
        return torch.cat([super().__call__(obs, values=values), number.reshape(-1, 1)], 1)


# The frame stages that release the GIL, and whose results depend only on their settings.
COMPILED = (DecodePNG, ChannelsFirst, Resize)


@dataclasses.dataclass(frozen=True)
class ScaleObs(Fitted):
    """Maps the range of each feature in the data to [-1, 1]. A constant feature becomes 0."""

    def summarise(self, values: Tensor) -> Stats:
        return {"low": values.amin(0).float(), "high": values.amax(0).float()}

    def merge(self, left: Stats, right: Stats) -> Stats:
        return merge_ranges(left, right)

    def finish(self, summary: Stats) -> Stats:
        radius = (summary["high"] - summary["low"]) / 2
        return {"centre": summary["low"] + radius, "radius": torch.where(radius > 0, radius, 1)}

    def __call__(self, values: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return (values.float() - centre) / radius

    def _suits(self, name: str, spec: Spec) -> bool:
        return not spec.is_image and super()._suits(name, spec)


@dataclasses.dataclass(frozen=True)
class ScaleActions(ScaleObs):
    """Maps the range of the data's actions to [-1, 1] for training, and back for acting."""

    column: str = dataclasses.field(default="action", kw_only=True)

    def summarise(self, action: Tensor) -> Stats:
        if not action.is_floating_point():
            raise ValueError("it needs continuous actions")
        return super().summarise(action)

    def inverse(self, action: Tensor, *, centre: Tensor, radius: Tensor) -> Tensor:
        return action * radius + centre

    def _suits(self, name: str, spec: Spec) -> bool:
        return spec.is_float
