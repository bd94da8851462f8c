"""The subcommand `diagnose`."""

from typing import Annotated

import typer

import ray_ood
from ray_ood.cli.data import Backbone, Method, One, TrustCode, given, option, switch


def diagnose(
    run: Annotated[str, typer.Argument(help="A run's folder.")],
    method: Method = None,
    json: Annotated[bool, switch("--json", "Print the cues and slices as JSON.")] = False,
    examples: Annotated[
        bool,
        switch("--examples", "Put phrases, texts and images into the page. They may be private."),
    ] = False,
    data: Annotated[
        One, option("DIR", "The prepared dataset, if it has moved.", "the run's own")
    ] = None,
    backbone: Backbone = None,
    trust_code: TrustCode = False,
) -> None:
    """Name what a run's model leans on, and where it fails."""
    ray_ood.diagnose(**given(locals()))
