"""A user's own data: a table of loans, the ways in which people save one, and class folders."""

import csv
import datetime
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
from PIL import Image

import ray_ood
from ray_ood.data.dataset import Dataset
from ray_ood.io.storage import Folder


def make_loans(rows=120, seed=0):
    generator = np.random.default_rng(seed)
    income = generator.lognormal(8, 1, rows).round(2)
    start = datetime.date(2020, 1, 1)
    return pd.DataFrame(
        {
            "loan_id": np.arange(rows) + 1000,
            "yearly income": np.where(np.arange(rows) % 17 == 3, np.nan, income),
            "children": generator.integers(4, size=rows),
            "opened": [
                start + datetime.timedelta(int(d)) for d in generator.integers(0, 1500, rows)
            ],
            "branch": generator.choice(["Zürich", "Köln, Süd", "NA"], rows),
            "region": generator.choice(["EU", "NA"], rows),
            "repaid": np.where(np.log(income) + generator.normal(0, 1, rows) > 8, "Yes", "No"),
        }
    )


def make_sites(rows=150):
    generator = np.random.default_rng(0)
    x = generator.normal(size=rows)
    return pd.DataFrame(
        {
            "site": generator.choice(["east", "north", "west"], rows),
            "x": x,
            "kind": generator.choice(["a", "b", "c"], rows),
            "y": np.where(x + generator.normal(size=rows) > 0, "yes", "no"),
        }
    )


def prepare(source, out, **options):
    options = {"label": "repaid", "attribute": "region"} | options
    return Dataset.open(Folder.at(ray_ood.prepare("table", source=source, out=out, **options)))


def prepare_sites(source, out, **options):
    return prepare(source, out, label="y", attribute=None, **options)


def _csv(frame, **options):
    return frame.to_csv(index=False, **options)


def _dates(frame, pattern):
    return _csv(frame.assign(opened=[day.strftime(pattern) for day in frame["opened"]])).encode()


def _serials(frame):
    days = [(day - datetime.date(1899, 12, 30)).days for day in frame["opened"]]
    return _csv(frame.assign(opened=days)).encode()


def _untidy(frame):
    frame = frame.rename(columns=lambda name: f" {name.upper().replace(' ', '_')} ")
    frame.iloc[::3, -1] = [f" {label.lower()}. " for label in frame.iloc[::3, -1]]
    frame.insert(2, "", "")
    lines = _csv(frame).splitlines()
    return "\n".join(["Loans, all branches", "", *lines[:9], "", ",,,", *lines[9:], ",,,"]).encode()


def _workbook(frame):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    sheet = book.create_sheet("loans")
    for row in [["Loans"], [], frame.columns, *frame.astype(object).values]:
        sheet.append([None, *(None if value != value else value for value in row)])
    book.save(file := io.BytesIO())
    return file.getvalue()


def _archive(frame):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("part-10.csv", _csv(frame[50:][frame.columns[::-1]], sep=";", decimal=","))
        archive.writestr("part-2.parquet", frame[:50].to_parquet())
        archive.writestr("README.txt", "Loans")
    return file.getvalue()


def _records(frame):
    rows = [{k: v for k, v in row.items() if v == v} for row in frame.to_dict("records")]
    return "\n".join(json.dumps(row, default=str) for row in rows).encode()


def _thousands(frame):
    spelt = [f"{value:,.2f} €".translate({44: 46, 46: 44}) for value in frame["yearly income"]]
    return _csv(frame.assign(**{"yearly income": spelt}), sep=";").replace("nan €", "n/a").encode()


SAVED = {
    "semicolons.csv": lambda frame: _csv(frame, sep=";", decimal=",").encode("cp1252"),
    "thousands.csv": _thousands,
    "tabs.txt": lambda frame: _csv(frame, sep="\t", lineterminator="\r\n").encode("utf-16"),
    "marked.csv": lambda frame: _csv(frame, quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "untidy.csv": _untidy,
    "reversed.csv": lambda frame: _csv(frame[frame.columns[::-1]]).encode(),
    "floats.csv": lambda frame: _csv(frame.astype({"children": float})).encode(),
    "american.csv": lambda frame: _dates(frame, "%m/%d/%Y"),
    "german.csv": lambda frame: _dates(frame, "%d.%m.%y"),
    "written.csv": lambda frame: _dates(frame, "%B %d, %Y"),
    "serials.csv": _serials,
    "packed.csv.gz": lambda frame: gzip.compress(_csv(frame).encode()),
    "book.xlsx": _workbook,
    "rows.jsonl": _records,
    "typed.parquet": lambda frame: frame.to_parquet(),
    "parts.zip": _archive,
}


def save(frame, folder, name):
    (folder / name).write_bytes(SAVED[name](frame))
    return folder / name


def make_pets(folder, rows=24):
    """Class folders of red cats and green dogs, and a table about them."""
    generator, about = np.random.default_rng(0), []
    for row in range(rows):
        pet = ["cat", "dog"][row % 2]
        pixels = generator.integers(0, 200, (20 + 3 * row, 60, 3), np.uint8)
        pixels[..., row % 2] += 50
        (folder / pet).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{pet}/{row}.png")
        place, site = ["in", "out"][row // 2 % 2], "AE"[row >= 20]
        about.append((f"{pet}/{row}.png", pet, place, f"owner {row // 2}", site))
    return pd.DataFrame(about, columns=["file", "pet", "place", "owner", "site"])
