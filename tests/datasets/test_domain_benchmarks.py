import csv
import shutil
from collections import Counter

import numpy as np
import pytest
from PIL import Image

from ray_ood import UserError
from ray_ood.datasets import read_benchmark

STYLES = ["art_painting", "cartoon", "photo", "sketch"]
OBJECTS = ["dog", "elephant", "giraffe", "guitar", "horse", "house", "person"]
PRODUCTS = ["books", "dvd", "electronics", "kitchen"]


@pytest.fixture
def pacs(tmp_path):
    for style in STYLES:
        for name in OBJECTS:
            folder = tmp_path / "source" / "kfold" / style / name
            folder.mkdir(parents=True)
            (folder / "Thumbs.db").write_bytes(b"junk")
            for number in range(5):
                Image.new("L", (4, 4), number).save(folder / f"{number}.png")
    return tmp_path / "source"


def reviews(folder, rows):
    with (folder / "reviews.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("text", "label", "domain"), *rows])
    return folder


def test_one_style_is_test_and_a_fifth_of_each_other_is_validation(pacs, tmp_path):
    archive = shutil.make_archive(tmp_path / "PACS", "zip", pacs)
    counts = Counter()
    for rows in read_benchmark("pacs", archive, {"holdout": "cartoon"}).rows:
        for name, style, label in zip(rows.name, rows.environment, rows.label, strict=True):
            assert name.startswith(f"{STYLES[style]}/{OBJECTS[label]}/")
            counts[rows.split, STYLES[style]] += 1
    others = ["art_painting", "photo", "sketch"]
    assert counts == {
        ("test", "cartoon"): 35,
        **{("train", style): 28 for style in others},
        **{("validation", style): 7 for style in others},
    }


def test_a_missing_class_is_named(pacs):
    shutil.rmtree(pacs / "kfold" / "photo" / "horse")
    with pytest.raises(UserError, match="photo/horse holds no images"):
        list(read_benchmark("pacs", pacs, {}).rows)


@pytest.mark.parametrize("name", ["pacs", "amazon_reviews"])
@pytest.mark.parametrize("given", [False, True])
def test_without_the_files_the_message_says_what_to_pass(name, given, tmp_path):
    with pytest.raises(UserError, match="as --source"):
        list(read_benchmark(name, tmp_path if given else None, {}).rows)


def test_the_copies_of_a_review_share_a_split_a_domain_and_an_entity(tmp_path):
    rows = [
        (spelling.format(product, number), ["negative", "positive"][number % 2], product)
        for spelling in ("{} {}", " {}  {}", "{} {} ")
        for product in PRODUCTS
        for number in range(10)
    ]
    source = reviews(tmp_path, [*rows, ("BOOKS 1", "positive", "kitchen")])
    parts = list(read_benchmark("amazon_reviews", source, {}).rows)
    assert [len(part.name) for part in parts] == [72, 18, 30]
    assert np.bincount(parts[1].environment).tolist() == [6, 6, 6]
    homes = {
        (tuple(text.lower().split()), part.split, domain, entity)
        for part in parts
        for text, domain, entity in zip(
            part.inputs["text"], part.environment, part.entity, strict=True
        )
    }
    assert len(homes) == len({entity for *_, entity in homes}) == 40
