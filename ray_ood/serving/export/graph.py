"""Builds an ONNX graph by hand, for the parts of a model that are no torch module."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

# The first with operators that split and match strings.
OPSET = 20
_ML, _ML_OPSET, _IR_VERSION = "ai.onnx.ml", 3, 10
# Every inner value's name begins with this, and no column's does.
_INNER = " /"
BOOL, INT64, STRING = TensorProto.BOOL, TensorProto.INT64, TensorProto.STRING
FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE


class Graph:
    """A value is known by its name. Any other operand becomes a constant."""

    def __init__(self) -> None:
        self.model = helper.make_model(
            helper.make_graph([], "ray_ood", [], []),
            ir_version=_IR_VERSION,
            opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(_ML, _ML_OPSET)],
        )
        self._names = (f"{_INNER}{number}" for number in itertools.count())

    def input(self, name: str, kind: int, shape: Sequence[int | str] = ("rows",)) -> str:
        self.model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, kind: int, shape: Sequence[int | str]) -> None:
        self.model.graph.node.append(helper.make_node("Identity", [value], [name]))
        self.model.graph.output.append(helper.make_tensor_value_info(name, kind, shape))

    def __call__(self, operator: str, *operands: Any, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return its first output."""
        inputs = [value if isinstance(value, str) else self._constant(value) for value in operands]
        names = list(itertools.islice(self._names, outputs))
        domain = _ML if operator in ("LabelEncoder", "TreeEnsembleRegressor") else None
        node = helper.make_node(operator, inputs, names, domain=domain, **attributes)
        self.model.graph.node.append(node)
        return names[0]

    def _constant(self, value: Any) -> str:
        name = next(self._names)
        self.model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def include(self, model: onnx.ModelProto, given: Mapping[str, str]) -> list[str]:
        """Add another model's nodes, and return its outputs. Inputs not `given` become ours."""
        prefix = f"{next(self._names)}/"
        part, own = onnx.compose.add_prefix(model, prefix).graph, self.model.graph
        for value in model.graph.input:
            if value.name not in given:
                own.input.append(value)
            source = given.get(value.name, value.name)
            own.node.append(helper.make_node("Identity", [source], [prefix + value.name]))
        own.node.extend(part.node)
        own.initializer.extend(part.initializer)
        return [value.name for value in part.output]
