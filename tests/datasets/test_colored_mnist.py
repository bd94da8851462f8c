import gzip
import hashlib
import shutil
from dataclasses import replace

import numpy as np
import pytest

from ray_ood import UserError
from ray_ood.datasets import mnist, read_benchmark
from tests.support import make_mnist, serving

SMALL = {"train_rows": 20, "validation_rows": 9}


@pytest.fixture
def folder(tmp_path):
    return make_mnist(tmp_path / "MNIST" / "raw")


def read(source, **recipe):
    return list(read_benchmark("colored_mnist", source, recipe).rows)


def pixels(source):
    return [rows.inputs["pixels"].tobytes() for rows in read(source, **SMALL)]


def test_the_colour_is_the_channel_that_holds_every_second_pixel(folder):
    train, validation, test = read(folder, label_noise=0, **SMALL)
    assert (train.name[-1], validation.name[0], test.name[0]) == ("train-19", "train-21", "t10k-0")
    images = mnist.read_mnist(folder)[0].images
    for row, image in enumerate(train.inputs["pixels"]):
        assert (image[train.attribute[row]] == images[row, ::2, ::2]).all()
        assert not image[1 - train.attribute[row]].any()
        assert train.label[row] == (image[:, 0, 0].sum() > 5)


def test_the_files_are_found_packed_or_not(folder, tmp_path):
    expected = pixels(folder)
    archive = shutil.make_archive(tmp_path / "archive", "zip", folder)
    for source in (folder.parent, folder / "t10k-labels-idx1-ubyte.gz", archive):
        assert pixels(source) == expected
    packed = list(folder.iterdir())
    for path in packed:
        (folder / path.stem.replace("-idx", ".idx")).write_bytes(gzip.decompress(path.read_bytes()))
    assert pixels(folder) == expected
    for path in packed:
        path.unlink()
    assert pixels(folder) == expected


@pytest.mark.parametrize(
    "spoil",
    [lambda c: b"", lambda c: b"<html>" * 9, lambda c: c[:-9], lambda c: gzip.decompress(c)[:-1]],
)
def test_a_damaged_or_missing_file_is_named(spoil, folder):
    path = folder / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path} is cut short.*by hand"):
        pixels(folder)
    path.unlink()
    with pytest.raises(UserError, match=f"holds no {path.name}"):
        pixels(folder)


def test_more_rows_than_there_are_is_refused(folder):
    with pytest.raises(UserError, match="more than the 30 training images"):
        read(folder, train_rows=25, validation_rows=6)


def test_all_four_files_are_downloaded(folder, monkeypatch):
    files = {f"/{path.name}": path.read_bytes() for path in folder.iterdir()}
    last = files.pop("/t10k-labels-idx1-ubyte.gz")
    with serving(files) as (address, asked):
        downloads = [
            replace(
                download,
                urls=(f"{address}/{download.name}",),
                sha256=hashlib.sha256((folder / download.name).read_bytes()).hexdigest(),
            )
            for download in mnist.DOWNLOADS
        ]
        monkeypatch.setattr(mnist, "DOWNLOADS", downloads)
        with pytest.raises(
            UserError, match=r"answered 404.*train-images.*their folder as --source"
        ):
            pixels(None)
        files["/t10k-labels-idx1-ubyte.gz"] = last
        assert pixels(None) == pixels(folder)
    assert len(asked) == 5


def test_the_real_files_give_the_papers_environments(real_data):
    source = real_data("mnist")
    for download in mnist.DOWNLOADS:
        assert hashlib.sha256((source / download.name).read_bytes()).hexdigest() == download.sha256
    train, validation, test = splits = read(source)
    assert [np.bincount(rows.environment).tolist() for rows in splits] == [
        [25_000, 25_000],
        [3334, 3333, 3333],
        [0, 0, 10_000],
    ]
    assert not set(train.name) & set(validation.name)
    for rows in splits:
        for code in np.unique(rows.environment):
            flipped = (rows.attribute != rows.label)[rows.environment == code]
            assert flipped.mean() == pytest.approx([0.1, 0.2, 0.9][code], abs=0.02)
    digits = mnist.read_mnist(source)[1].digits
    assert (test.label != (digits >= 5)).mean() == pytest.approx(0.25, abs=0.015)
