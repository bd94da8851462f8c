"""The `ray-ood` command. Each subcommand is a thin call into the function of the same name."""

import contextlib
import json
from typing import Annotated

import typer

import ray_ood
from ray_ood.cli import data, watching
from ray_ood.cli.data import Many, One, given, option, switch
from ray_ood.cli.diagnose import diagnose
from ray_ood.io.exiting import command

app = typer.Typer(
    help="Train and tune classifiers that stay accurate on their worst group. "
    "Start with `prepare`, then `tune`, then `predict`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Experiment = Annotated[
    str,
    typer.Argument(
        help="A prepared dataset, an experiment's YAML file, or an experiment from `ray-ood list`."
    ),
]
Overrides = Annotated[
    Many,
    typer.Argument(metavar="KEY=VALUE", help="Settings to override, such as search.trials=8."),
]
Verbose = Annotated[bool, switch("--verbose", "Print every table of results before the summary.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ray-ood {ray_ood.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


app.command()(data.prepare)


@app.command()
def embed(
    data: Annotated[str, typer.Argument(help="A prepared dataset of images or text.")],
    backbone: Annotated[
        str,
        option(
            "NAME", "The pretrained model: timm/NAME, torchvision/NAME or a transformers model.", ""
        ),
    ],
    out: Annotated[str, option("DIR", "The folder to write the dataset of features to.", "")],
    max_tokens: Annotated[
        int | None, option("N", "Truncate each text to this many tokens.", "read texts whole")
    ] = None,
    image_size: Annotated[
        int | None, option("N", "Read images at N by N pixels.", "the backbone's own size")
    ] = None,
    focus: Annotated[
        str | None, option("FORM", "Embed each image's foreground, as `tokens` or as a `crop`.")
    ] = None,
    attention_backbone: Annotated[
        str | None,
        option("NAME", "The model whose attention finds the foreground.", "facebook/dinov2-small"),
    ] = None,
    precision: Annotated[
        str | None,
        option(
            "NAME",
            "float32, bfloat16 or int8.",
            "bfloat16 where the hardware has it, else float32, or int8 for DINOv2-small",
        ),
    ] = None,
) -> None:
    """Compute a frozen backbone's features for a dataset."""
    arguments = given(locals())
    from ray_ood.backend import cluster

    with cluster.warming_up(cluster.FOR_EMBEDDING):
        ray_ood.embed(**arguments)


@app.command()
def train(
    experiment: Experiment,
    overrides: Overrides = None,
    method: Annotated[
        One, option("NAME", "The study or method to train.", "the experiment's first study")
    ] = None,
    out: Annotated[
        One, option("DIR", "The folder to write the run to.", "runs/EXPERIMENT-METHOD")
    ] = None,
    verbose: Verbose = False,
) -> None:
    """Train one method once, with no hyperparameter search.

    A setting that `tune` would search takes its default value.
    """
    ray_ood.train(**given(locals()))


@app.command()
def tune(
    experiment: Experiment,
    overrides: Overrides = None,
    method: Annotated[
        Many, option("NAME", "A study or method to run.", "all in the experiment", repeat=True)
    ] = None,
    out: Annotated[
        One,
        option(
            "DIR", "The run's folder. A run that is already there is resumed.", "runs/EXPERIMENT"
        ),
    ] = None,
    trials: Annotated[
        int | None, option("N", "The number of trials in each study.", "search.trials")
    ] = None,
    from_run: Annotated[
        One,
        typer.Option(
            "--from",
            metavar="RUN",
            help="Begin with this run's best settings. It may be of another model or dataset.",
        ),
    ] = None,
    restart: Annotated[
        Many, option("NAME", "Delete this study's trials and start it again.", repeat=True)
    ] = None,
    dry_run: Annotated[
        bool,
        switch(
            "--dry-run",
            "Check the experiment, download its data and weights, and estimate its running "
            "time, without searching.",
        ),
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Search each method's hyperparameters and recommend a model."""
    from ray_ood.backend import cluster

    # A guess, since reading the experiment needs torch. A wrong one costs an idle process.
    without_ray = dry_run or "resources.ray=false" in (overrides or ())
    with contextlib.nullcontext() if without_ray else cluster.warming_up():
        ray_ood.tune(
            experiment,
            out=out,
            methods=method,
            overrides=overrides,
            trials=trials,
            from_run=from_run,
            restart=restart,
            dry_run=dry_run,
            verbose=verbose,
        )


@app.command()
def status(
    run: Annotated[str, typer.Argument(help="A run's folder or s3:// address.")],
    as_json: Annotated[bool, switch("--json", "Print the status as JSON.")] = False,
) -> None:
    """Show a run's progress, from any machine that can read it."""
    found = ray_ood.status(run, quiet=as_json)
    if as_json:
        print(json.dumps(found, indent=1))


app.command()(watching.trials)
app.command()(watching.watch)


@app.command()
def report(
    runs: Annotated[
        list[str], typer.Argument(help="A run's folder, finished or not. Give several to compare.")
    ],
    out: Annotated[
        One,
        option("DIR", "The folder to write to.", "the run's folder, or ./report for several runs"),
    ] = None,
    examples: Annotated[
        bool,
        switch("--examples", "Show the model's most confident mistakes. The rows may be private."),
    ] = False,
    data: Annotated[
        One,
        option("DIR", "For --examples, the prepared dataset if it has moved.", "the run's own"),
    ] = None,
) -> None:
    """Write a run's HTML report, and tables in Markdown, LaTeX and CSV."""
    ray_ood.report(**given(locals()))


app.command()(diagnose)
app.command()(data.predict)
app.command()(data.audit)


@app.command()
def export(
    run: data.Run,
    out: Annotated[str, option("PATH", "The new .onnx file or the new folder to write.", "")],
    format: Annotated[
        One,
        option(
            "onnx|transformers|timm",
            "The format to write.",
            "the backbone's library; onnx if it is neither, or if --out ends in .onnx",
        ),
    ] = None,
    inputs: Annotated[
        One,
        option(
            "features|columns",
            "What a table's ONNX file reads: the encoded rows, or the raw columns.",
            "features",
        ),
    ] = None,
    method: data.Method = None,
    backbone: data.Backbone = None,
    trust_code: data.TrustCode = False,
) -> None:
    """Export a trained model to ONNX, transformers or timm."""
    ray_ood.export(**given(locals()))


@app.command()
def check(
    method: Annotated[
        str, typer.Argument(help="Your method as FILE.py:CLASS, or a method from `ray-ood list`.")
    ],
    settings: Annotated[
        Many, typer.Argument(metavar="KEY=VALUE", help="Values for the method's settings.")
    ] = None,
    workers: Annotated[
        int,
        option(
            "N",
            "Check that training on this many Ray workers matches training in one process. "
            "0 skips that check and starts no Ray.",
            "2",
        ),
    ] = 2,
) -> None:
    """Test that your custom method trains and resumes correctly."""
    ray_ood.check(method, settings, workers=workers)


@app.command(name="list")
def catalogue() -> None:
    """List the methods, benchmarks and bundled experiments."""
    ray_ood.list()


def main() -> None:
    with command(owns_process=True):
        app(prog_name="ray-ood")
