"""Small real datasets, models and servers for the tests."""

import contextlib
import gzip
import http.server
import subprocess
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import optuna
import safetensors.torch
import torch
from PIL import Image

import ray_ood
from ray_ood.config.files import parse_overrides
from ray_ood.data.manifest import Description, Inputs
from ray_ood.data.writer import Rows, Source, write_dataset
from ray_ood.datasets import read_benchmark
from ray_ood.evaluation.selection import RULES
from ray_ood.io.storage import Folder
from ray_ood.models.hardware import has_bfloat16
from ray_ood.search.executor import LocalExecutor
from ray_ood.training.contract.subject import trace as trace
from ray_ood.training.loop import Loop
from ray_ood.training.study_parsing import parse_studies

ROOT = Path(__file__).parent.parent
SPLIT_ROWS = {"train": 240, "validation": 91, "test": 80}
# A frozen backbone runs in bfloat16 where the hardware has it.
EMBEDDING_TOLERANCE = (
    0.1 if has_bfloat16(torch.device("cpu")) or torch.cuda.is_available() else 1e-4
)
# Markup of every kind that we write.
HOSTILE = "=SUM(A1) <img src=//example.invalid/x onerror=alert(1)> </svg> $x_1$ 5% {{7*7}} [a](b)"


def feature_source(classes=2, attributes=True, environments=False, width=8, seed=0):
    """The label shows weakly in the first features, the attribute strongly in the next."""
    generator = np.random.default_rng(seed)
    description = Description(
        name="synthetic",
        inputs=Inputs(kind="features", views={"features": (width,)}),
        classes=[f"class {k}" for k in range(classes)],
        attributes=["a", "b"] if attributes else [],
        environments=["first", "second"] if environments else [],
    )
    chunks = []
    for split, rows in SPLIT_ROWS.items():
        label = (generator.random(rows) ** 1.5 * classes).astype(int)
        environment = generator.integers(2, size=rows)
        flip = 0.05 + 0.1 * environment if split == "train" else 0.5
        attribute = (label % 2) ^ (generator.random(rows) < flip)
        inputs = generator.standard_normal((rows, width))
        inputs[np.arange(rows), label] += 2
        inputs[:, classes] += 5 * attribute
        names = [f"{split}-{row}" for row in range(rows)]
        known = (attribute if attributes else None, environment if environments else None)
        chunks.append(Rows(split, names, {"features": inputs}, label, *known))
    return Source(description, chunks)


def make_features(folder, **options):
    return write_dataset(feature_source(**options), Folder.at(folder))


def make_text(folder, pairs=False):
    generator = np.random.default_rng(0)
    inputs = Inputs(kind="text", views={"text": (2 if pairs else 1,)})
    description = Description(
        name="words", inputs=inputs, classes=["no", "yes"], attributes=[".", "!"]
    )
    chunks = []
    for split in SPLIT_ROWS:
        label, attribute = np.arange(24) % 2, np.arange(24) // 2 % 2
        text = [
            f"{'the ' * generator.integers(4)}{['bad', 'good'][y]} film {'.!'[z]}"
            for y, z in zip(label, attribute, strict=True)
        ]
        columns = {"text": text, "text_pair": text[::-1]} if pairs else {"text": text}
        chunks.append(Rows(split, [str(row) for row in range(24)], columns, label, attribute))
    return write_dataset(Source(description, chunks), Folder.at(folder))


def make_birds(folder, rows=24):
    """A folder in the layout of Waterbirds."""
    generator = np.random.default_rng(0)
    lines = ["img_id,img_filename,y,split,place,place_filename"]
    (folder / "001.Bird").mkdir(parents=True)
    for row in range(rows):
        label, place, split = row % 2, row // 2 % 2, row // 4 % 3
        pixels = generator.integers(0, 100, (20, 30, 3), np.uint8)
        pixels[..., label] += 150
        Image.fromarray(pixels).save(folder / f"001.Bird/{row}.jpg")
        lines.append(f"{row + 1},001.Bird/{row}.jpg,{label},{split},{place},/o/ocean/{row}.jpg")
    (folder / "metadata.csv").write_text("\n".join(lines) + "\n")
    return folder


def make_images(folder, rows=24):
    source = read_benchmark("waterbirds", make_birds(folder / "source", rows), {})
    return write_dataset(source, Folder.at(folder / "prepared"))


def make_mnist(folder, train_rows=30):
    """MNIST's four files. Each image's first pixel is its digit plus one."""
    folder.mkdir(parents=True)
    for prefix, rows in (("train", train_rows), ("t10k", 10)):
        digits = np.arange(rows, dtype=np.uint8) % 10
        images = np.random.default_rng(0).integers(1, 256, (rows, 28, 28), np.uint8)
        images[:, 0, 0] = digits + 1
        for name, values in (("images-idx3", images), ("labels-idx1", digits)):
            header = np.array([0x800 + values.ndim, *values.shape], ">u4").tobytes()
            content = gzip.compress(header + values.tobytes())
            (folder / f"{prefix}-{name}-ubyte.gz").write_bytes(content)
    return folder


def make_bert(folder, dropout=0.0, layers=1):
    """A real, tiny BERT with its tokenizer, saved as transformers saves one."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "good", "bad", "film", ".", "!"]
    config = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        num_hidden_layers=layers,
        num_attention_heads=2,
        intermediate_size=16,
        hidden_dropout_prob=dropout,
        attention_probs_dropout_prob=dropout,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={w: i for i, w in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def make_vit(folder):
    import transformers

    config = transformers.ViTConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        image_size=224,
        patch_size=56,
    )
    torch.manual_seed(0)
    transformers.ViTModel(config).save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)
    return str(folder)


def make_trial(method, **entry):
    """Twenty steps of SGD in float64, unless `entry` says otherwise."""
    shared = {
        "optimizer": {"name": "sgd", "lr": 0.05, "weight_decay": 0.01},
        "training": {"steps": 20, "batch_size": 16, "precision": "float64", "evaluations": 4},
    }
    return parse_studies(method, entry, shared, run_code=True)[0].trial({})


def make_loop(trials, dataset, rule="accuracy", **options):
    return Loop(trials if isinstance(trials, list) else [trials], dataset, RULES[rule], **options)


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def optuna_trials(run, study):
    return optuna.load_study(study_name=study, storage=f"sqlite:///{run}/study.db").trials


def tune_here(experiment, out, methods=None, overrides=None, command=None, **options):
    """`ray_ood.tune` with `resources.ray=false`. The run records `command` as its command line."""
    overrides = parse_overrides(overrides) | {"resources.ray": False}
    recorded = mock.patch("ray_ood.api.tune.command_line", return_value=command)
    with recorded if command else contextlib.nullcontext():
        return ray_ood.tune(experiment, out=out, methods=methods, overrides=overrides, **options)


def without_ray():
    """For commands that must run as they are written, and so cannot set `resources.ray`."""
    return mock.patch("ray_ood.backend.executor.RayExecutor", LocalExecutor)


def command(*arguments, **options):
    line = [sys.executable, "-m", "ray_ood", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, timeout=600, **options)


@contextlib.contextmanager
def serving(files):
    """Serve {path: bytes, or (bytes, the length to claim)} on loopback. Yield address and log."""
    asked = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path not in files:
                return self.send_error(404)
            entry = files[self.path]
            content, length = entry if isinstance(entry, tuple) else (entry, len(entry))
            self.send_response(200)
            self.send_header("Content-Length", str(length))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *arguments):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()
