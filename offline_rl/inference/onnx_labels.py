"""Makes an ONNX model take and give text, where the traced network has codes."""

from collections.abc import Mapping, Sequence
from typing import Any

from offline_rl.data.labels import UNKNOWN

_DOMAIN = "ai.onnx.ml"
_DOMAIN_VERSION = 2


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
