from ray_ood.io.storage import Folder
from ray_ood.runs.run import Run
from ray_ood.runs.trial_log import stored_requests
from ray_ood.search.priors import PRIORS
from tests.support import tune_here


def test_the_priors_follow_the_defaults_inside_the_ranges(features, tmp_path):
    rcsv = {"lambda": {"loguniform": [1, 10], "default": 5}, "gamma": 0.5}
    experiment = {
        "data": features.folder.uri,
        "methods": {"rcsv": rcsv},
        "training": {"steps": 2},
        "search": {"trials": 9, "seeds": 0, "stop_on_ties": False},
    }
    tune_here(experiment, tmp_path)
    asked, priors = stored_requests(Run(Folder.at(tmp_path)).jobs("rcsv")), PRIORS["rcsv"]
    assert asked[0]["lambda"] == 5
    rhos = [prior["rho"] for prior in priors]
    assert [point["rho"] for point in asked[1:4]] == rhos
    assert [point["lambda"] for point in asked[2:4]] == [prior["lambda"] for prior in priors[1:]]
    assert all(1 <= point["lambda"] <= 10 and "gamma" not in point for point in asked)
    assert not any(point["rho"] in rhos for point in asked[4:])
