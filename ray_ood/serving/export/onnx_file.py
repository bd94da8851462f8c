"""A winner as one ONNX file, whose metadata says how to feed it."""

import contextlib
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_ood.errors import UserError, summary
from ray_ood.models.forest_module import Forest
from ray_ood.serving.export.network import FORMAT, ExportedNetwork, cannot_drop_phrases

Feed = dict[str, np.ndarray]

_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_OUTPUTS = ["logits", "probabilities", "prediction", "unseen"]
# The size of the largest protobuf message.
_MOST_BYTES = 2**31 - 2**24


def require_onnx() -> None:
    if missing := [name for name in _PACKAGES if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"Exporting as ONNX needs {' and '.join(missing)}. Install the extra `ray-ood[onnx]`, "
            f"or run: pip install {' '.join(missing)}"
        )


class _Modules(nn.Module):
    """All of the model that torch runs. It gives the logits, or the features that trees read."""

    def __init__(self, whole: ExportedNetwork, names: list[str]) -> None:
        super().__init__()
        self.whole, self.names = whole, names
        self.classifier = whole.saved.classifier
        self.backbone: Any = whole.backbone

    def forward(self, inputs: list[Tensor]) -> Tensor:
        features = inputs[0]
        if self.whole.inputs.kind == "text":
            tokens = dict(zip(self.names, inputs, strict=True))
            features = self.whole.joined(self.backbone.views(tokens))
        elif self.backbone is not None:
            features = self.whole.joined(self.backbone(features))
        return features if isinstance(self.classifier, Forest) else self.whole.on_features(features)


def _feed(whole: ExportedNetwork) -> Feed:
    if whole.inputs.kind != "text":
        return {"features" if whole.inputs.kind == "features" else "pixels": whole.probe}
    if whole.backbone is None:
        raise UserError("This model reads strings with code of its own, which ONNX cannot hold.")
    text: Any = whole.backbone
    return {name: t.numpy() for name, t in text.tensors(text.windows(whole.probe)).items()}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter has much to say about its own workings."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def to_onnx(whole: ExportedNetwork, columns: bool = False) -> bytes:
    """With `columns`, the graph takes a table's raw columns in place of its encoded rows."""
    import onnxruntime

    steps, metadata = whole.saved.preprocessing, _metadata(whole)
    if columns and not (steps and steps.features):
        raise UserError("This model does not read a table's columns. Leave out --inputs.")
    if columns and steps and steps.dropped_phrases:
        raise cannot_drop_phrases(steps, "Leave out --inputs")
    feed = _feed(whole)
    try:
        with _quiet():
            model, feed = _assemble(whole, feed, columns)
            for key, value in metadata.items():
                model.metadata_props.add(key=key, value=value)
            content: bytes = model.SerializeToString()
            onnxruntime.disable_telemetry_events()
            session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
            logits = session.run(["logits"], feed)[0]
    except UserError:
        raise
    except Exception as error:  # The exporter and the runtime share no base class of errors.
        cause = summary(error.__cause__ or error)
        raise UserError(f"ONNX cannot hold this model ({cause}). Use ray_ood.load.") from error
    if not whole.agrees(logits):
        raise UserError(
            "The ONNX version of this model gives different logits, so it is not written."
        )
    return content


def _assemble(whole: ExportedNetwork, feed: Feed, columns: bool) -> tuple[Any, Feed]:
    """The encoding, if asked for; the torch modules; any trees; and the decision. And its feed."""
    from ray_ood.serving.export.forest_graph import add_forest
    from ray_ood.serving.export.graph import BOOL, FLOAT, INT64, OPSET, Graph
    from ray_ood.serving.export.raw_columns import add_encoding, input_names

    graph, saved, offset = Graph(), whole.saved, whole.offset.astype(np.float32)
    given, fed, unknown = {}, feed, None
    if columns:
        assert saved.preprocessing and whole.table
        names = input_names(saved.preprocessing, _OUTPUTS)
        given["features"], unknown = add_encoding(graph, saved.preprocessing, names)
        fed = dict(zip(names, whole.table.columns, strict=True))
    if isinstance(saved.classifier, Forest):
        if whole.frozen:
            (features,) = graph.include(_traced(whole, feed, OPSET), given)
        else:
            features = given.get("features") or graph.input(
                "features", FLOAT, ["rows", *whole.shape]
            )
        logits = add_forest(graph, saved.classifier, features)
    else:
        (logits,) = graph.include(_traced(whole, feed, OPSET), given)
    scaled = graph("Mul", logits, np.float32(saved.decision.scale))
    calibrated = graph("Add", scaled, np.array(saved.decision.bias or 0.0, np.float32))
    by_class: list[int | str] = ["rows", len(saved.classes)]
    graph.output("logits", logits, FLOAT, by_class)
    graph.output("probabilities", graph("Softmax", calibrated), FLOAT, by_class)
    largest = graph("ArgMax", graph("Add", logits, offset), axis=1, keepdims=0)
    graph.output("prediction", largest, INT64, ["rows"])
    if unknown:
        graph.output("unseen", unknown, BOOL, ["rows"])
    return graph.model, fed


def _traced(whole: ExportedNetwork, feed: Feed, opset: int) -> Any:
    modules = _Modules(whole, list(feed)).eval()
    if sum(parameter.nbytes for parameter in modules.parameters()) > _MOST_BYTES:
        raise UserError(
            "This model is larger than 2 GB, the limit for one ONNX file. Export it as a folder."
        )
    text = whole.inputs.kind == "text"
    axes = {0: "rows", 1: "tokens"} if text else {0: "rows"}
    # Traced on fewer rows and tokens than it is checked on, so that a fixed size would show.
    example = [torch.tensor(values[:-1, :-1] if text else values[:-1]) for values in feed.values()]
    program = torch.onnx.export(
        modules,
        (example,),
        input_names=list(feed),
        opset_version=opset,
        dynamic_shapes=([axes] * len(feed),),
        verbose=False,
    )
    assert program is not None
    return _without_traces(program.model_proto)


def _without_traces(message: Any) -> Any:
    """Nodes would otherwise carry tracebacks, with the paths of the exporting machine."""
    for field, value in message.ListFields():
        if field.name in ("metadata_props", "doc_string"):
            message.ClearField(field.name)
        elif field.message_type is not None:
            for inner in [value] if hasattr(value, "ListFields") else value:
                _without_traces(inner)
    return message


def _metadata(whole: ExportedNetwork) -> dict[str, str]:
    preprocessing = whole.saved.preprocessing
    left_out: dict[str, Any] = {"reading": True}
    if preprocessing and preprocessing.reading.version == 1:
        # This encoding may hold values that point at one person, also as a number's extremes.
        left_out["features"] = {"__all__": {"values", "words", "knots", "fill", "days"}}
    about = {
        "format": FORMAT,
        "classes": whole.saved.classes,
        "inputs": whole.inputs.model_dump(),
        "preprocessing": preprocessing and preprocessing.model_dump(exclude=left_out),
    }
    if whole.inputs.kind != "text":
        return {"ray_ood": json.dumps(about)}
    text: Any = whole.backbone
    about |= {"max_tokens": text.window, "prompt": text.prompt}
    return {"ray_ood": json.dumps(about), "tokenizer": whole.tokenizer().to_str()}
