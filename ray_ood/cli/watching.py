"""The subcommands that follow a search: `trials` and `watch`."""

import json
from typing import Annotated

import typer

import ray_ood
from ray_ood.cli.data import option, switch

Run = Annotated[str, typer.Argument(help="A run's folder or s3:// address, finished or not.")]


def trials(
    run: Run,
    top: Annotated[int | None, option("N", "How many to list.", "20, or all with --json")] = None,
    as_json: Annotated[bool, switch("--json", "Print the trials as JSON.")] = False,
) -> None:
    """List a run's best trials, with their scores and settings."""
    found = ray_ood.trials(run, top=top, quiet=as_json)
    if as_json:
        print(json.dumps(found, indent=1))


def watch(
    run: Run,
    port: Annotated[
        int | None, option("N", "The port to listen on.", "8266, or any free port if that is taken")
    ] = None,
) -> None:
    """Serve a run's page on this machine, and keep it current."""
    ray_ood.watch(run, port=port)
