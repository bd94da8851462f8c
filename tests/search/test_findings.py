"""What a run says of its winner: the environments that it found, and its accuracy in each."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import safetensors.torch
import torch

from ray_ood.data.writer import Source, write_dataset
from ray_ood.io.storage import Folder
from ray_ood.models.saving import load_model
from ray_ood.training.study_parsing import parse_studies
from tests.support import feature_source, make_features, make_loop, tune_here

AIL = {"vae_steps": 4, "adversary_steps": 4, "adversary_slow_lr": 0.05, "clusters": 3}


def test_the_findings_are_those_of_the_saved_step(features, tmp_path, capsys):
    experiment = {
        "data": features.folder.uri,
        "methods": {"ail": AIL, "erm": {}},
        "optimizer": {"lr": 0.5},
        "training": {"steps": 20, "batch_size": 32},
        "search": {"trials": 3, "seeds": 1},
    }
    results = tune_here(experiment, tmp_path, verbose=True)["methods"]
    assert "findings" not in results["erm"]
    assert "all_environments" not in results["erm"]
    winner, folder = results["ail"], tmp_path / results["ail"]["folder"]
    loop = make_loop(
        parse_studies("ail", winner["config"], {})[0].trial({}), features, "worst_group"
    )
    method, by_step, record = loop.learner.method, {}, loop.board.record

    def recording(step, *arguments):
        by_step[step] = method.findings(loop.whole).environment.numpy()
        record(step, *arguments)

    loop.board.record = recording
    loop.run()
    rows = pd.read_parquet(tmp_path / "rows/ail/environments.parquet")
    assert (rows["environment"] == by_step[winner["step"]]).all()
    assert (rows["environment"] != by_step[max(by_step)]).any()
    method.finder().load_state_dict(safetensors.torch.load_file(folder / "finder.safetensors"))
    assert (method.findings(loop.whole).environment.numpy() == rows["environment"]).all()

    printed, attribute = capsys.readouterr().out, features.labels("train").attribute
    assert len(winner["findings"]["environments"]) == 3
    for found in winner["findings"]["environments"]:
        own = rows[rows["environment"] == found["environment"]]
        assert found["n"] == len(own)
        if len(own):
            minority = attribute[own["row_id"]] != own["label"]
            assert found["minority_share"] == pytest.approx(minority.mean())
            typical = own.sort_values(["label", "distance"]).iloc[0]
            assert found["typical"][0]["row_id"] == typical["row_id"]
            assert "name" not in found["typical"][0]
            assert f"{typical['name']} (" in printed


def test_findings_need_no_attribute(tmp_path, capsys):
    data = make_features(tmp_path / "data", attributes=False)
    small = {"training.steps": 4, "search.trials": 1, "search.seeds": 0}
    experiment = {"data": data.folder.uri, "methods": {"ail": AIL}}
    winner = tune_here(experiment, tmp_path / "run", None, small, verbose=True)["methods"]["ail"]
    assert winner["selection"] == "worst_class"
    assert winner["findings"]["attribute_explained"] is None
    assert "most typical rows" in capsys.readouterr().out


def test_every_environment_is_scored_and_the_lowest_is_found_for_each_seed(tmp_path, capsys):
    source = feature_source(environments=True)
    train, validation, test = source.rows
    train.label[train.environment == 1] = np.arange(train.environment.sum()) % 2
    extra = replace(validation, split="far", environment=None)
    data = write_dataset(
        Source(source.description, [train, validation, test, extra]), Folder.at(tmp_path / "data")
    )
    experiment = {
        "data": data.folder.uri,
        "methods": {"erm": {"optimizer": {"lr": 0.05}, "training": {"steps": 20}}},
        "search": {"seeds": 2, "select": "worst_environment"},
    }
    winner = tune_here(experiment, tmp_path / "run", verbose=True)["methods"]["erm"]
    model = load_model(Folder.at(tmp_path / "run/winners/erm")).classifier

    def right(rows):
        logits = model(torch.from_numpy(rows.inputs["features"]).float())
        return logits.argmax(-1).numpy() == rows.label

    expected = {
        (rows.split, name): right(rows)[rows.environment == code].mean()
        for rows in (train, test)
        for code, name in enumerate(["first", "second"])
    } | {("far", None): right(extra).mean()}
    saved = winner["saved"]["all_environments"]
    cells = {(c["split"], c["environment"]): c["accuracy"] for c in saved["environments"]}
    assert cells == pytest.approx(expected)
    assert saved["worst_environment"] == min(cells.values()) == cells["train", "second"]
    lowest = [seed["all_environments"]["worst_environment"] for seed in winner["seeds"]]
    assert winner["all_environments"]["worst_environment"] == pytest.approx(np.mean(lowest))
    table = capsys.readouterr().out.partition("Accuracy in every environment")[2]
    assert "far" in table
    assert f"{100 * np.mean(lowest):.1f} ±" in table
