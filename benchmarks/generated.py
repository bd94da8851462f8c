"""Random datasets and an untrained BERT, for benchmarks that need no download."""

from pathlib import Path

import numpy as np
from PIL import Image

from ray_ood.data.dataset import Dataset
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.io.storage import Folder

# The rows of validation and of test, which these benchmarks barely read.
_HELD_OUT = 16


def _dataset(folder: Path, inputs: Inputs, values: list | np.ndarray) -> Dataset:
    description = Description(
        name="generated", inputs=inputs, classes=["0", "1"], attributes=["a", "b"]
    )
    chunks = []
    for split, count in (("train", len(values)), ("validation", _HELD_OUT), ("test", _HELD_OUT)):
        rows, columns = np.arange(count), {inputs.default_view: values[:count]}
        chunks.append(Rows(split, list(map(str, rows)), columns, rows % 2, rows // 2 % 2))
    return write_dataset(Source(description, chunks), Folder.at(folder / "prepared"))


def photos(folder: Path, count: int, side: int = 224) -> Dataset:
    """JPEG files of a photograph's size. They are also in `folder / "files"`, by class."""
    generator, files = np.random.default_rng(0), []
    for row in range(count):
        path = folder / f"files/{row % 2}/{row}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(generator.integers(256, size=(24, 32, 3), dtype=np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(path, quality=90)
        files.append(path.read_bytes())
    inputs = Inputs(kind="images", views={"image": (3, side, side)}, resize=(side * 8 // 7,) * 2)
    return _dataset(folder, inputs, files)


def texts(folder: Path, count: int, words: int) -> Dataset:
    """Texts of half to all of so many words, each of which is one of `bert`'s tokens."""
    generator = np.random.default_rng(0)
    values = [
        " ".join(f"w{word}" for word in generator.integers(100, size=length))
        for length in generator.integers(words // 2, words + 1, count)
    ]
    return _dataset(folder, Inputs(kind="text", views={"text": (1,)}), values)


def features(folder: Path, count: int, width: int) -> Dataset:
    values = np.random.default_rng(0).standard_normal((count, width), np.float32)
    return _dataset(folder, Inputs(kind="features", views={"features": (width,)}), values)


def bert(folder: Path, **sizes: int) -> str:
    """The folder of a BERT with random weights. The sizes default to those of BERT base."""
    import transformers

    from ray_ood.models.backbones.hub import quiet

    config = transformers.BertConfig(**sizes)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{word}" for word in range(100))]
    with quiet():
        transformers.BertModel(config).save_pretrained(folder)
    vocabulary = {token: code for code, token in enumerate(tokens)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)
    return str(folder)
