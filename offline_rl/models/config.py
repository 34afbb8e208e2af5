"""`Model`: the architecture of every network that an algorithm uses."""

import dataclasses

from torch import nn

from offline_rl.core.errors import UserError, require_choice, require_positive

NAMES = ("auto", "mlp", "cnn", "lstm", "gru")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Model:
    """An encoder, dense layers, and optionally a recurrent layer, in that order.

    Args:
        encoder: `auto` gives pictures a CNN and flattens the rest. `mlp` flattens all, and `cnn`
            insists on a picture. Your own `nn.Module` gets `obs` as floats and returns `[N, F]`.
        convs: `(channels, kernel, stride)` for each layer, with an optional padding after them.
            The default is the Nature CNN, or three small layers for pictures under 36 pixels.
        hidden: Dense layers. The default is (256, 256), (512,) after a CNN, none after your own.
        memory: `lstm` or `gru`.
    """

    encoder: str | nn.Module = "auto"
    convs: tuple[tuple[int, ...], ...] | None = None
    hidden: tuple[int, ...] | None = None
    memory: str | None = None
    memory_size: int = 128

    def __post_init__(self) -> None:
        if not isinstance(self.encoder, nn.Module):
            require_choice("encoder", self.encoder, "auto", "mlp", "cnn")
        require_choice("memory", self.memory, None, "lstm", "gru")
        require_positive(memory_size=self.memory_size, hidden=min(self.hidden or (1,)))
        for layer in self.convs or ():
            if len(layer) not in (3, 4) or min(layer[:3]) < 1:
                raise UserError(
                    f"Each of convs must be (channels, kernel, stride), not {self.convs}."
                )

    @property
    def _state_size(self) -> int:
        """The length of the recurrent state vector. An LSTM's holds both h and c."""
        if self.memory is None:
            return 0
        return 2 * self.memory_size if self.memory == "lstm" else self.memory_size


def as_model(model: Model | str | nn.Module) -> Model:
    """Turns a `model=` argument, which may be a name or a user's encoder, into a `Model`."""
    if isinstance(model, Model):
        return model
    if not isinstance(model, nn.Module):
        require_choice("model", model, *NAMES)
    if model in ("lstm", "gru"):
        return Model(memory=str(model))
    return Model(encoder=model)
