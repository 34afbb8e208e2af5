"""Converts a `Model` to and from JSON. A user's encoder is saved as class name and arguments."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from offline_rl.core import code_identity, serialization, user_code
from offline_rl.core.errors import UserError
from offline_rl.models import freezing
from offline_rl.models.config import Model
from offline_rl.models.encoders import Encoder, dummy_inputs
from offline_rl.models.networks import NetworkFactory
from offline_rl.seeding import seeded


def describe(factory: NetworkFactory) -> dict[str, Any]:
    """The factory's model as JSON."""
    model = factory.model
    fields = {field.name: getattr(model, field.name) for field in dataclasses.fields(model)}
    if isinstance(model.encoder, nn.Module):
        encoder_class = type(model.encoder)
        fields["encoder"] = {
            "name": encoder_class.__name__,
            "fields": _encoder_arguments(factory),
            "origin": user_code.origin_of(encoder_class),
            "frozen": freezing.describe(model.encoder),
        }
    return serialization.as_json(fields, "The model")


def _encoder_arguments(factory: NetworkFactory) -> dict[str, Any] | None:
    """The constructor arguments of a user's encoder, or None if they cannot be recovered.

    They are read from attributes of the same name, and must rebuild a module that acts the same.
    """
    encoder: Any = factory.model.encoder
    parameters = inspect.signature(type(encoder)).parameters
    try:
        attributes = {name: value for name, value in vars(encoder).items() if name in parameters}
        arguments = serialization.as_json(attributes, "")
        return arguments if _rebuilds_the_same(factory, arguments) else None
    except Exception:
        return None


@torch.no_grad()
def _rebuilds_the_same(factory: NetworkFactory, arguments: Mapping[str, Any]) -> bool:
    """Whether an encoder made with `arguments` has the original's layers and outputs."""
    encoder_class: Any = type(factory.model.encoder)
    with seeded():
        new_encoder = encoder_class(**serialization.with_tuples(arguments))
        new_model = dataclasses.replace(factory.model, encoder=new_encoder)
        original = Encoder(factory.model, factory.inputs, factory.actions).eval()
        rebuilt = Encoder(new_model, factory.inputs, factory.actions).eval()
    rebuilt.load_state_dict(original.state_dict())
    inputs = dummy_inputs(factory.inputs)
    return torch.equal(original(inputs), rebuilt(inputs)) and repr(original) == repr(rebuilt)


def restore(description: Mapping[str, Any], supplied: nn.Module | None = None) -> Model:
    """The inverse of `describe`. A user's encoder is built again, unless it is `supplied`."""
    fields = serialization.with_tuples(description)
    encoder = fields["encoder"]
    if isinstance(encoder, Mapping):
        if supplied is None:
            fields["encoder"] = _build_user_encoder(encoder)
        else:
            fields["encoder"] = supplied
    return Model(**fields)


def _build_user_encoder(description: Mapping[str, Any]) -> nn.Module:
    name = description["name"]
    arguments = description["fields"]
    if arguments is None:
        raise UserError(
            f"This needs your own model {name!r}, whose arguments could not be saved. Build it as "
            "you did for training, and pass it as model=."
        )
    encoder_class = user_code.find(name, description.get("origin"), _is_module_class)
    if encoder_class is None:
        raise user_code.missing("model", name)
    if code_identity.has_changed(description.get("origin", {}), user_code.origin_of(encoder_class)):
        raise UserError(
            f"Your model {name!r} has changed since the run was trained, in its code or in a "
            "constant that it uses. Use the code as it was. If the change leaves its results as "
            "they were, build the model yourself and pass it as model=."
        )
    encoder: nn.Module = encoder_class(**arguments)
    if "frozen" in description:
        freezing.restore(encoder, description["frozen"])
    return encoder


def _is_module_class(candidate: Any) -> bool:
    return isinstance(candidate, type) and issubclass(candidate, nn.Module)
