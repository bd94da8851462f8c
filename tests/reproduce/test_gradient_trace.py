"""The trace of the gradient, against its closed form."""

import numpy as np
import pytest

from ray_ood.evaluation.selection import RULES
from reproduce.gradient_trace import effective_rows, main, trace
from tests.support import make_loop, make_trial


def test_a_rows_part_in_erms_gradient_is_twice_its_chance_of_a_mistake(features):
    trial = make_trial("erm", training={"steps": 1, "batch_size": "full"})
    (traced,) = trace([trial], features, RULES["accuracy"])
    odds = np.exp(make_loop(trial, features).whole.logits("train")[0])
    label = features.labels("train").label
    right = odds[np.arange(len(label)), label] / odds.sum(1)
    np.testing.assert_allclose(traced.gradient, 2 * (1 - right) / len(label), rtol=1e-5)
    assert effective_rows(np.array([3.0, 3, 0, 0])) == pytest.approx(2)


def test_the_table_has_a_row_for_each_study(features, tmp_path):
    page = tmp_path / "rcsv.md"
    page.write_text("<!-- trace of colored_mnist10 -->\n<!-- end -->\n")
    small = [f"data={features.folder.uri}", "model.name=linear", "training.steps=2"]
    main(["colored_mnist10", *small, "--pages", str(tmp_path)])
    labels = features.labels("train")
    share = 100 * (labels.attribute != labels.label).mean()
    assert f"| *every row alike* |  | {share:.1f} |" in page.read_text()
    assert page.read_text().count("| `") == 5
