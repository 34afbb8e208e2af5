"""A `Model` as JSON. A user's own encoder is saved as its class name and its arguments."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from offline_rl.core import serialization, user_code
from offline_rl.core.errors import UserError
from offline_rl.models.config import Model
from offline_rl.models.encoders import Encoder, stand_ins
from offline_rl.models.networks import NetworkFactory


def describe(factory: NetworkFactory) -> dict[str, Any]:
    model = factory.model
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    if isinstance(model.encoder, nn.Module):
        user_code.seen[type(model.encoder).__name__] = type(model.encoder)
        fields["encoder"] = {"name": type(model.encoder).__name__, "fields": _arguments(factory)}
    return serialization.as_json(fields, "The model")


@torch.no_grad()
def _arguments(factory: NetworkFactory) -> dict[str, Any] | None:
    """Those kept as attributes of the same name, if they rebuild a module that acts the same."""
    encoder: Any = factory.model.encoder
    names = inspect.signature(type(encoder)).parameters
    try:
        fields = serialization.as_json({n: v for n, v in vars(encoder).items() if n in names}, "")
        with torch.random.fork_rng([]):
            rebuilt = dataclasses.replace(
                factory.model, encoder=type(encoder)(**serialization.with_tuples(fields))
            )
            ours, theirs = (
                Encoder(m, factory.inputs, factory.actions).eval() for m in (factory.model, rebuilt)
            )
        theirs.load_state_dict(ours.state_dict())
        rows = stand_ins(factory.inputs)
        return (
            fields if torch.equal(ours(rows), theirs(rows)) and repr(ours) == repr(theirs) else None
        )
    except Exception:
        return None


def restore(description: Mapping[str, Any], supplied: nn.Module | None = None) -> Model:
    fields = serialization.with_tuples(description)
    if isinstance(own := fields["encoder"], Mapping):
        fields["encoder"] = (
            _own_encoder(own["name"], own["fields"]) if supplied is None else supplied
        )
    return Model(**fields)


def _own_encoder(name: str, arguments: Mapping[str, Any] | None) -> nn.Module:
    if arguments is None:
        raise UserError(
            f"This needs your own model {name!r}, whose arguments could not be saved. Build it as "
            "you did for training, and pass it as model=."
        )
    cls = user_code.find(
        name, lambda found: isinstance(found, type) and issubclass(found, nn.Module)
    )
    if cls is None:
        raise user_code.missing("model", name)
    return cls(**arguments)
