import shutil
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver.chrome.service import Service

from ray_ood.data.writer import Source, write_dataset
from ray_ood.io.storage import Folder
from tests.support import HOSTILE, feature_source, tune_here


@pytest.fixture(scope="session")
def hostile_run(tmp_path_factory):
    """A finished run in which every name is markup, and each test entity has two rows."""
    folder, source = tmp_path_factory.mktemp("hostile"), feature_source()
    names = {"name": HOSTILE, "classes": [HOSTILE, "=1+1"], "attributes": ["@a|b", "\\end{x} & y"]}
    rows = [
        replace(
            chunk,
            name=[f"{HOSTILE} {name}" for name in chunk.name],
            entity=[f"{chunk.split} {row // 2}" for row in range(len(chunk.name))],
        )
        for chunk in source.rows
    ]
    data = write_dataset(
        Source(source.description.model_copy(update=names), rows), Folder.at(folder / "data")
    )
    methods = {
        "erm": {},
        "same": {"method": "erm"},
        HOSTILE: {"method": "rcsv", "lambda": {"loguniform": [0.3, 10]}},
        "dfr": {"heads": 2},
        "inferred": {"method": "ermrs_yz", "groups": "weak_view"},
        "broken": {"method": "erm", "optimizer": {"name": "sgd", "lr": 1e30, "weight_decay": 1e30}},
    }
    experiment = {
        "data": data.folder.uri,
        "methods": methods,
        "optimizer": {"lr": {"loguniform": [1e-3, 0.05]}},
        "training": {"steps": 30, "batch_size": 32, "evaluations": 3},
        "search": {"trials": 12, "seeds": 3},
        "decision": {"threshold": "worst_group"},
    }
    tune_here(experiment, folder / "run", command=f"ray-ood tune '{HOSTILE}'")
    return folder / "run"


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    # No name resolves, so a request is seen and goes nowhere, and so do the browser's own.
    for flag in (
        "headless",
        "no-sandbox",
        "no-proxy-server",
        "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    ):
        options.add_argument(f"--{flag}")
    options.set_capability("goog:loggingPrefs", {"performance": "ALL", "browser": "ALL"})
    with webdriver.Chrome(options, Service(driver)) as opened:
        yield opened
