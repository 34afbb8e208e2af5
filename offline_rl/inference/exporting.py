"""Exports a policy, with its connectors inside, to ONNX or `torch.export`."""

import contextlib
import io
import json
import logging
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.builtin.observations import Resize
from offline_rl.connectors.graph.stage import Stage
from offline_rl.core.column_names import natural_key
from offline_rl.core.errors import UserError, import_extra, require_choice, require_local
from offline_rl.core.specs import Spec, specs_to_json
from offline_rl.data.labels import TEXT, UNKNOWN, Labels
from offline_rl.data.storage.store import LOCAL, PathLike
from offline_rl.inference.actor import Actor, acting_stages, zeros
from offline_rl.inference.features import Features
from offline_rl.inference.loading import as_policy
from offline_rl.inference.policy import Policy

FORMATS = ("onnx", "pt2")
_EXAMPLE_ROWS = 3
# `_silenced` changes process-wide state, which two overlapping threads would fail to restore.
_exporting = threading.Lock()
_DOMAIN = "ai.onnx.ml"
_DOMAIN_VERSION = 2
_FIRST_RIGHT_ANTIALIAS = "0.7.1"


def export(
    policy: Policy | PathLike,
    path: PathLike,
    *,
    format: str | None = None,
    overwrite: bool = False,
    probabilities: bool = False,
) -> dict[str, Any]:
    """Writes the greedy policy as one file, and gives its `inputs` and `outputs` in order.

    Every tensor has a leading batch axis. Each `state/NAME` input starts as zeros, and then takes
    the `next_state/NAME` output of the step before. The format defaults to the file's ending.
    `probabilities` adds an output for each discrete action, with an entry for each choice.
    ONNX takes and gives text as text. In `pt2` it is a position in the signature's `labels`.
    A `Flow` policy also takes `noise`, standard normal numbers.
    """
    require_local(path)
    file = Path(path)
    if not format:
        format = "pt2" if file.suffix == ".pt2" else "onnx"
    require_choice("format", format, *FORMATS)
    if file.exists() and not overwrite:
        raise UserError(f"{path} exists. Name another file, or add --overwrite (overwrite=True).")
    policy = as_policy(policy)
    actor = policy._actor
    stages = acting_stages(actor.chain, actor.network.trunk.encoder.specs)
    for stage in stages:
        if stage.cpu_only:
            raise UserError(
                f"{stage} cannot be exported: it works on NumPy arrays. Write it with torch "
                "operations."
            )
    if format == "onnx":
        _require_onnxscript(stages)
    module = _FlatActor(actor, policy._features.labels, probabilities)
    signature = _signature(module, policy._features.with_conditions(actor.conditions), format)
    try:
        content = _serialize(module, module.inputs, format, signature)
    except Exception as error:
        cause = str(error.__cause__ or error).strip()
        first_line = cause.partition("\n")[0][:200]
        raise UserError(
            f"{_culprit(actor, stages, format)} cannot be exported to {format} ({first_line}). "
            "Use plain torch operations, with no branch on a tensor's values, and shape[0] for "
            "len()."
        ) from error
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        LOCAL.put(str(file), content)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error}.") from error
    return signature


def _require_onnxscript(stages: Sequence[Stage]) -> None:
    """An extra's bound is not enforced unless the extra is named when installing."""
    version = import_extra("onnxscript", "onnx").__version__
    if natural_key(version) >= natural_key(_FIRST_RIGHT_ANTIALIAS):
        return
    for stage in stages:
        if isinstance(stage.connector, Resize) and stage.connector.antialias:
            raise UserError(
                f"onnxscript {version} would export {stage} with wrong pixels at the edges. Run: "
                f'pip install "onnxscript>={_FIRST_RIGHT_ANTIALIAS}"'
            )


class _FlatActor(nn.Module):
    """An actor that takes and returns positional tensors, named by `inputs` and `outputs`."""

    def __init__(self, actor: Actor, labels: Labels, probabilities: bool) -> None:
        super().__init__()
        self.actor = actor
        # Tables from an action's code to its id or one-hot vector. Text is left to `with_text`.
        self.stored_actions = {
            name: torch.from_numpy(vocabulary.rows)
            for name, vocabulary in labels.items()
            if vocabulary.dtype != TEXT
        }
        spaces = actor.network.head.actions
        discrete = [
            name
            for name, part in zip(spaces.names, spaces.components, strict=True)
            if part.space.discrete
        ]
        if probabilities and not discrete:
            raise UserError("Continuous actions have no probabilities. Leave out --probabilities.")
        if probabilities and not actor.has_probabilities:
            raise UserError(
                "A chunk of actions has no probabilities, and neither has a critic's choice. Leave "
                "out --probabilities."
            )
        self.with_probabilities = discrete if probabilities else []
        state_inputs = {f"state/{name}": spec for name, spec in actor.state_specs.items()}
        noise_input = {"noise": actor.noise_spec} if actor.noise_spec else {}
        self.inputs = actor.input_specs | noise_input | state_inputs
        self.outputs = [
            *actor.env_spec.actions,
            *(f"next_state/{name}" for name in actor.state_specs),
            *(f"probabilities/{name}" for name in self.with_probabilities),
        ]

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        inputs = dict(zip(self.inputs, tensors, strict=True))
        state = {name: inputs.pop(f"state/{name}") for name in self.actor.state_specs}
        noise = inputs.pop("noise") if self.actor.noise_spec else None
        observed = self.actor.observe(inputs, state)
        actions, next_state = self.actor.choose(observed, noise)
        for name, rows in self.stored_actions.items():
            actions[name] = rows[actions[name]]
        distribution = observed.outputs["policy"]
        probabilities = distribution._probabilities() if self.with_probabilities else {}
        return (*actions.values(), *(next_state[name] for name in state), *probabilities.values())


def _signature(module: _FlatActor, features: Features, format: str) -> dict[str, Any]:
    """Describes the exported file's `inputs` and `outputs`.

    `columns` names the entries of each vector, and `labels` each column's choices, in order.
    """
    signature: dict[str, Any] = {"inputs": specs_to_json(module.inputs), "outputs": module.outputs}
    columns = {name: list(features.sources_of(name)) for name in module.inputs}
    columns = {name: sources for name, sources in columns.items() if len(sources) > 1}
    if columns:
        signature["columns"] = columns
    labels = {
        name: vocabulary
        for name, vocabulary in features.labels.items()
        if name in module.inputs or name in module.outputs
    }
    if labels:
        signature["labels"] = {name: list(each.labels) for name, each in labels.items()}
    if format == "onnx":
        for name in labels.keys() & module.inputs.keys():
            signature["inputs"][name]["dtype"] = "string"
    return signature


class _StageModule(nn.Module):
    """One stage as a module, so that it can be exported alone."""

    def __init__(self, stage: Stage) -> None:
        super().__init__()
        self.stage = stage

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.stage(*tensors)


def is_exportable(spec_of: Callable[[str], Spec], stage: Stage, format: str) -> bool:
    """Whether the stage exports alone. `spec_of` gives the spec of each key that it reads."""
    input_specs = {}
    for index, source in enumerate(stage.inputs):
        spec = spec_of(source.key)
        input_specs[str(index)] = Spec((*source.steps_shape, *spec.shape), spec.dtype)
    try:
        _serialize(_StageModule(stage), input_specs, format, None)
    except Exception:
        return False
    return True


def _culprit(actor: Actor, stages: list[Stage], format: str) -> str:
    """Names the cause of a failed export: the first stage that fails alone, or else the model."""
    for stage in stages:
        if not is_exportable(actor.chain.spec, stage, format):
            return str(stage)
    return "The model"


def _serialize(
    module: nn.Module, input_specs: dict[str, Spec], format: str, signature: dict[str, Any] | None
) -> bytes:
    """Traces the module with a dynamic batch axis, and returns the exported file's content."""
    example = tuple(zeros(input_specs, _EXAMPLE_ROWS).values())
    batch_axes = tuple({0: torch.export.Dim.DYNAMIC} for _ in example)
    with _silenced():
        # `forward(*tensors)` counts as one argument.
        program = torch.export.export(module.eval(), example, dynamic_shapes=(batch_axes,))
        if format == "pt2":
            stream = io.BytesIO()
            extra_files = {"signature.json": json.dumps(signature)}
            torch.export.save(program, stream, extra_files=extra_files)
            return stream.getvalue()
        names = {}
        if signature:
            names = {"input_names": list(signature["inputs"]), "output_names": signature["outputs"]}
        onnx: Any = torch.onnx.export(program, verbose=False, **names)
        model = onnx.model_proto
        if signature:
            labels = signature.get("labels", {})
            texts = {
                name: each
                for name, each in labels.items()
                if all(isinstance(label, str) for label in each)
            }
            with_text(model, texts)
            model.metadata_props.add(key="signature", value=json.dumps(signature))
        return bytes(model.SerializeToString())


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hides the exporters' warnings, logs and progress. The caller reports their failures."""
    with (
        _exporting,
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        previous_level = logging.root.manager.disable
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(previous_level)


def with_text(model: Any, labels: Mapping[str, Sequence[str]]) -> None:
    """Adds a `LabelEncoder` at each of the model's inputs and outputs that `labels` names."""
    from onnx import TensorProto, helper

    graph = model.graph
    inputs = {each.name: each for each in graph.input}
    outputs = {each.name: each for each in graph.output}
    for name, texts in labels.items():
        coded = f"{name}:codes"
        _rename(graph, name, coded)
        codes = list(range(len(texts)))
        table: dict[str, Any]
        if name in inputs:
            # ONNX wants at least one key.
            table = {"keys_strings": texts or [""], "values_int64s": codes or [UNKNOWN]}
            table["default_int64"] = UNKNOWN
            encoder = helper.make_node("LabelEncoder", [name], [coded], domain=_DOMAIN, **table)
            graph.node.insert(0, encoder)
        else:
            table = {"keys_int64s": codes, "values_strings": texts}
            decoder = helper.make_node("LabelEncoder", [coded], [name], domain=_DOMAIN, **table)
            graph.node.append(decoder)
        (inputs | outputs)[name].type.tensor_type.elem_type = TensorProto.STRING
    if labels:
        model.opset_import.append(helper.make_opsetid(_DOMAIN, _DOMAIN_VERSION))


def _rename(graph: Any, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        node.output[:] = [new if name == old else name for name in node.output]
    for described in graph.value_info:
        if described.name == old:
            described.name = new
