import hashlib
import shutil
from pathlib import Path

import numpy as np
import pytest

from ray_ood import UserError
from ray_ood.datasets import punctuated_sst2, read_benchmark
from ray_ood.datasets.download import Download
from tests.support import serving

DEV = "sentence\tlabel\nit is n't `` well-made '' , no ! \t0\n\"a $ 4 café ... \t1\n"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "SST-2").mkdir()
    lines = [f"film {row} . \t{row % 2}\n" for row in range(20)]
    (folder / "train.tsv").write_text("".join(["sentence\tlabel\n", *lines]))
    (folder / "dev.tsv").write_text(DEV, "utf-8")
    return folder


def read(source, **recipe):
    recipe = {"validation_rows": 5, "label_noise": 0} | recipe
    return {rows.split: rows for rows in read_benchmark("punctuated_sst2", source, recipe).rows}


def texts(source):
    return {split: rows.inputs["text"] for split, rows in read(source).items()}


def test_the_mark_is_the_only_punctuation_and_is_the_attribute(folder):
    splits = read(folder)
    test = splits["test"]
    assert [text[:-2] for text in test.inputs["text"]] == ["it is nt well made no", "a $ 4 café"]
    assert (test.name, test.label.tolist()) == (["dev.tsv:2", "dev.tsv:3"], [0, 1])
    for rows in splits.values():
        assert [text[-2:] for text in rows.inputs["text"]] == [
            f" {'!.'[z]}" for z in rows.attribute
        ]
    assert len({*splits["train"].name, *splits["validation"].name}) == 20
    fewer = read(folder, train_rows=6)
    assert len(fewer["train"].name) == 6
    assert fewer["validation"].inputs == splits["validation"].inputs


def test_bad_files_and_sizes_are_refused(folder):
    with pytest.raises(UserError, match="more than the 20 rows"):
        read(folder, train_rows=16)
    (folder / "dev.tsv").write_text(DEV + "fine\tgood\n", "utf-8")
    with pytest.raises(UserError, match=r"dev\.tsv, line 4: label is 'good'"):
        read(folder)
    (folder / "dev.tsv").unlink()
    with pytest.raises(UserError, match=r"holds no dev\.tsv"):
        read(folder)


def test_the_archive_is_downloaded(folder, tmp_path, monkeypatch):
    # GLUE's archive holds the treebank's own files as well.
    (folder / "original").mkdir()
    (folder / "original" / "README.txt").write_text("")
    content = Path(shutil.make_archive(tmp_path / "glue", "zip", tmp_path, "SST-2")).read_bytes()
    with serving({"/SST-2.zip": content}) as (address, _):
        download = Download((f"{address}/SST-2.zip",), hashlib.sha256(content).hexdigest())
        monkeypatch.setattr(punctuated_sst2, "DOWNLOAD", download)
        assert texts(None) == texts(folder)


@pytest.mark.slow
def test_the_real_files_give_the_papers_environments(real_data):
    splits = read(real_data("sst2"), validation_rows=5000, label_noise=0.25)
    assert {split: np.unique(rows.environment).tolist() for split, rows in splits.items()} == {
        "train": [0, 1],
        "validation": [0, 1, 2, 3, 4],
        "test_0.7": [2],
        "test_0.8": [3],
        "test": [4],
    }
    assert [len(rows.name) for rows in splits.values()] == [62_349, 5000, 872, 872, 872]
    for rows in splits.values():
        for code in np.unique(rows.environment):
            flipped = (rows.attribute != rows.label)[rows.environment == code]
            assert flipped.mean() == pytest.approx([0.2, 0.1, 0.7, 0.8, 0.9][code], abs=0.045)
    lines = (real_data("sst2") / "train.tsv").read_text("utf-8").split("\n")
    truth = [int(lines[int(name.split(":")[1]) - 1][-1]) for name in splits["train"].name]
    assert (splits["train"].label != truth).mean() == pytest.approx(0.25, abs=0.01)
