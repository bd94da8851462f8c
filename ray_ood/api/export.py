"""`export`: writes a model for ONNX Runtime, transformers or timm."""

from pathlib import Path
from typing import Any

from ray_ood.data.preprocessing import Preprocessing
from ray_ood.errors import UserError, unknown
from ray_ood.io.events import note
from ray_ood.io.storage import Folder, Location
from ray_ood.reporting.terminal.tables import say
from ray_ood.runs.winners import find_winner
from ray_ood.serving.export.network import ExportedNetwork
from ray_ood.serving.export.onnx_file import require_onnx, to_onnx
from ray_ood.serving.network import Network
from ray_ood.tables.numbers import DURATION

_FORMATS = ("onnx", "transformers", "timm")
_INPUTS = ("features", "columns")


def export(
    run: Location,
    *,
    out: Location,
    format: str | None = None,
    inputs: str | None = None,
    method: str | None = None,
    backbone: Location | None = None,
    trust_code: bool = False,
) -> str:
    """Write a run's model in a format that runs without ray-ood.

    Parameters
    ----------
    run : path
        The folder of a run, or of one model in its `winners/`.
    out : path
        The folder to write, or a file whose name ends in `.onnx`. It must be new or empty.
    format : {"onnx", "transformers", "timm"}, optional
        The default is the library that the model's backbone came from. It is "onnx" if the
        model has no such backbone, or if `out` ends in `.onnx`.
    inputs : {"features", "columns"}, optional
        What the ONNX graph of a table's model takes: the encoded rows, which is the default, or
        the raw columns, so that serving needs nothing but onnxruntime.
    method, backbone, trust_code : optional
        Which model to take and how to load it, as for `load`.

    Returns
    -------
    str
        The path of the file or folder that was written.

    Examples
    --------
    >>> import ray_ood
    >>> results = ray_ood.train("demo", out="run", overrides={"training.steps": 20})
    >>> ray_ood.export("run", out="model.onnx")
    '...model.onnx'
    """
    if format is not None and format not in _FORMATS:
        raise unknown("format", format, _FORMATS)
    if inputs is not None and inputs not in _INPUTS:
        raise unknown("kind of inputs", inputs, _INPUTS)
    if inputs and format not in (None, "onnx"):
        raise UserError(f"--inputs is for ONNX files, and the format is {format}. Leave one out.")
    target = Folder.at(out)
    is_file = target.uri.lower().endswith(".onnx")
    if target.has() if is_file else target.names():
        raise UserError(f"{target} exists already. Remove it, or choose another --out.")
    if is_file and format not in (None, "onnx"):
        raise UserError(f"{format} loads a folder, and {target} names an ONNX file. Rename it.")
    if is_file or format == "onnx":
        require_onnx()
    winner = find_winner(run, method)
    network = ExportedNetwork.of(Network.load(winner, backbone, trust_code))
    target = target.as_private_as(winner)
    format = format or ("onnx" if is_file or inputs else network.library or "onnx")
    if format == "onnx":
        require_onnx()
        target = target if is_file else target / "model.onnx"
        target.write("", to_onnx(network, inputs == "columns"))
        say(f"Wrote {target}. onnxruntime gives the winner's logits with it.")
        if (steps := network.saved.preprocessing) and steps.features:
            note(*_how_to_feed(steps, inputs))
        _note_limits(network, is_folder=False)
        return target.uri
    if format != network.library:
        others = " or ".join(filter(None, [network.library, "onnx"]))
        raise UserError(f"This winner has no backbone from {format}. Use --format {others}.")
    with target.staging() as staged:
        usage = _write_folder(network, Path(staged.uri))
        target.publish(staged, last="config.json")
    say(f"Wrote {target}. {usage.format(str(target))}")
    _note_limits(network, is_folder=True)
    return target.uri


def _how_to_feed(steps: Preprocessing, inputs: str | None) -> list[str]:
    if inputs != "columns":
        return [
            "It reads encoded rows, which ray_ood.load(RUN).inputs(rows) gives. For a file that "
            "reads the raw columns, add --inputs columns."
        ]
    lines = [
        "It has an input for each column: numbers as float64, with NaN for a gap, and other "
        "columns as strings, with '' for a gap."
    ]
    if dates := [feature.column for feature in steps.features if feature.kind == "date"]:
        lines.append(f"Give {', '.join(dates)} as float64 seconds since 1970, in UTC.")
    units = {DURATION: "seconds", "%": "a fraction, where 1 is 100%"}
    for column, unit in steps.reading.units.items():
        lines.append(
            f"Give {column} as a plain number: {units.get(unit, f'the amount in {unit}')}."
        )
    if steps.reading.version == 1:
        lines.append(
            "Warning: the file holds the columns' values, and a dataset of format 1 keeps even "
            "those that only one person has. Before you share it, prepare the table again."
        )
    return lines


def _note_limits(network: ExportedNetwork, is_folder: bool) -> None:
    """Say what `predict` does to a text or an image that the export cannot do."""
    steps, embedded = network.saved.preprocessing, network.saved.embedded
    if embedded and embedded.precision == "int8":
        note("Its backbone runs in float32, and `predict`'s in int8, so close calls may differ.")
    if network.inputs.kind == "text":
        text: Any = network.backbone
        cut = "Pass truncation=True to cut" if is_folder else "Its tokenizer cuts"
        ours = "as `predict` does"
        if text.max_tokens != text.window:
            ours = "whereas `predict` reads it in windows and may then answer otherwise"
        note(f"It reads up to {text.window:,} tokens. {cut} a longer text there, {ours}.")
        if text.prompt:
            note(f"Begin each text with the model's prompt, {text.prompt!r}.")
    elif steps and network.inputs.kind != "features":
        if is_folder and steps.fit != "stretch" and not network.crops_to_a_square:
            note(f"Its processor stretches images, so {steps.fit} them to its shape first.")
        for scale in steps.pixels.scales.values() if steps.pixels else ():
            note(
                "It was trained on images of more than 8 bits. Scale them first, so that "
                f"{scale.black:g} becomes 0 and {scale.white:g} becomes 255, or take the pixels "
                "from ray_ood.load(RUN).inputs(images)."
            )


def _write_folder(network: ExportedNetwork, folder: Path) -> str:
    """Write the model, and return a sentence on how to load it, with `{}` for its path."""
    # Each library takes seconds to import, so only the one that is needed is imported.
    if network.library == "timm":
        from ray_ood.serving.export.timm_folder import write_timm

        write_timm(network, folder)
        return 'Load it with timm.create_model("local-dir:{}", pretrained=True).'
    from ray_ood.serving.export.transformers_folder import write_transformers

    return f'Load it with transformers.pipeline("{write_transformers(network, folder)}", "{{}}").'
