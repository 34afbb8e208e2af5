"""Exports a policy, with its connectors inside, to ONNX or `torch.export`."""

import contextlib
import io
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.errors import UserError, import_extra, require_choice
from offline_rl.core.specs import Spec, specs_to_json
from offline_rl.data.storage.files import PathLike
from offline_rl.inference.actor import Actor, acting_stages
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy, zeros

FORMATS = ("onnx", "pt2")
_EXAMPLE_ROWS = 3


def export(
    policy: Policy | PathLike, path: PathLike, *, format: str | None = None, overwrite: bool = False
) -> dict[str, Any]:
    """Writes the greedy policy as one file, and gives its `inputs` and `outputs` in order.

    Every tensor has a leading batch axis. Each `state/NAME` input starts as zeros, and then takes
    the `next_state/NAME` output of the step before. The format defaults to the file's ending.
    """
    file = Path(path)
    format = format or ("pt2" if file.suffix == ".pt2" else "onnx")
    require_choice("format", format, *FORMATS)
    if file.exists() and not overwrite:
        raise UserError(f"{path} exists. Name another file, or add --overwrite (overwrite=True).")
    if format == "onnx":
        import_extra("onnxscript", "onnx")
    actor = as_policy(policy)._actor
    stages = acting_stages(actor.chain, actor.network.trunk.encoder.specs)
    for stage in stages:
        if stage.cpu_only:
            raise UserError(
                f"{stage} cannot be exported: it works on NumPy arrays. Write it with torch "
                "operations."
            )
    flat = _Flat(actor)
    signature = {"inputs": specs_to_json(flat.inputs), "outputs": flat.outputs}
    try:
        content = serialized(
            flat, tuple(zeros(flat.inputs, _EXAMPLE_ROWS).values()), format, signature
        )
    except Exception as error:
        culprit = next(
            (str(s) for s in stages if not is_exportable(actor.chain.spec, s, format)), "The model"
        )
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:200]
        raise UserError(
            f"{culprit} cannot be exported to {format} ({cause}). Use plain torch operations, "
            "with no branch on a tensor's values, and shape[0] for len()."
        ) from error
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_name(f".{file.name}.new").write_bytes(content)
        file.with_name(f".{file.name}.new").replace(file)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error
    return signature


class _Flat(nn.Module):
    def __init__(self, actor: Actor) -> None:
        super().__init__()
        self.actor = actor
        self.inputs = actor.input_specs | {
            f"state/{n}": spec for n, spec in actor.state_specs.items()
        }
        self.outputs = [
            *actor.env_spec.actions,
            *(f"next_state/{name}" for name in actor.state_specs),
        ]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        given = dict(zip(self.inputs, tensors, strict=True))
        state = {name: given.pop(f"state/{name}") for name in self.actor.state_specs}
        actions, following = self.actor(given, state)
        return (*actions.values(), *(following[name] for name in state))


class _Alone(nn.Module):
    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.stage(*tensors)


def is_exportable(spec_of: Any, stage: Stage, format: str) -> bool:
    specs = {}
    for index, (key, offsets) in enumerate(stage.inputs):
        steps = () if isinstance(offsets, int) else (len(offsets),)
        specs[str(index)] = Spec((*steps, *spec_of(key).shape), spec_of(key).dtype)
    try:
        serialized(_Alone(stage), tuple(zeros(specs, _EXAMPLE_ROWS).values()), format, None)
    except Exception:
        return False
    return True


def serialized(
    module: nn.Module, example: tuple[Tensor, ...], format: str, signature: dict[str, Any] | None
) -> bytes:
    shapes = (tuple({0: torch.export.Dim.DYNAMIC} for _ in example),)
    with contextlib.ExitStack() as stack:
        # The exporters narrate their progress, and their failures are reported by the caller.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        program = torch.export.export(module.eval(), example, dynamic_shapes=shapes)
        if format == "pt2":
            stream = io.BytesIO()
            torch.export.save(
                program, stream, extra_files={"signature.json": json.dumps(signature)}
            )
            return stream.getvalue()
        names = (
            {"input_names": list(signature["inputs"]), "output_names": signature["outputs"]}
            if signature
            else {}
        )
        onnx: Any = torch.onnx.export(program, verbose=False, **names)
        return bytes(onnx.model_proto.SerializeToString())
