"""`prepare` and `embed`."""

from ray_ood.config.files import Overrides, parse_overrides
from ray_ood.config.sections import EmbedSettings
from ray_ood.data.dataset import Dataset
from ray_ood.data.writer import write_dataset
from ray_ood.datasets import read_benchmark
from ray_ood.embedding import Embedding
from ray_ood.reporting.tables import print_groups, say
from ray_ood.storage import Folder, Location


def prepare(
    name: str,
    *,
    out: Location | None = None,
    source: Location | None = None,
    settings: Overrides | None = None,
) -> str:
    """Write the benchmark `name` as a prepared dataset, print its groups, and return its folder.

    `source` is the benchmark's archive or folder; without it the benchmark is downloaded.
    `settings` change the numbers of its recipe. `out` defaults to `data/NAME`.
    """
    rows = read_benchmark(name, source, parse_overrides(settings))
    dataset = write_dataset(rows, Folder.at(out or f"data/{name}"))
    print_groups(dataset)
    return dataset.folder.uri


def embed(data: Location, *, backbone: str, out: Location, max_tokens: int | None = None) -> str:
    """Write a frozen backbone's features of a prepared dataset to `out`, and return that folder.

    Finished chunks are cached, so the same call continues after an interruption.
    """
    request = EmbedSettings.parse({"backbone": backbone, "max_tokens": max_tokens}, "")
    embedding = Embedding(Dataset.open(Folder.at(data)), request.backbone, request.max_tokens)
    dataset = embedding.write(Folder.at(out))
    views = [f"{name} ({shape[0]})" for name, shape in dataset.manifest.inputs.views.items()]
    say(f"Wrote {dataset.folder}. Views, the default first: {', '.join(views)}.")
    return dataset.folder.uri
