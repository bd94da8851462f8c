import itertools

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.mixture import GaussianMixture
from torch.distributions import Bernoulli, Normal, kl_divergence

from ray_ood import UserError
from ray_ood.data.manifest import Inputs
from ray_ood.data.writer import Source, write_dataset
from ray_ood.datasets import read_benchmark
from ray_ood.io.storage import Folder
from ray_ood.methods.ail import disagreement
from ray_ood.methods.ail_clusters import VAE, Clusters
from ray_ood.methods.invariance import mean_risk, squared_gradient
from ray_ood.training.context import JobContext
from ray_ood.training.learner import under
from tests.support import (
    assert_same,
    feature_source,
    make_bert,
    make_images,
    make_loop,
    make_text,
    make_trial,
    trace,
    tune_here,
)

SMALL = {"vae_steps": 4, "vae_width": 6, "latents": 2, "adversary_steps": 4, "warmup": 0.5}
SMALL |= {"vae_batch_size": 16, "adversary_batch_size": 16}


def ail(training=(), **entry):
    return make_trial("ail", **SMALL | entry, training={"steps": 8, **dict(training)})


def stages_run(traced):
    return {key.split(".")[1] for key in traced if key.startswith("gradient")}


@pytest.mark.parametrize("pixels", [True, False])
def test_the_vaes_loss_is_the_negative_elbo(pixels):
    torch.manual_seed(0)
    vae = VAE(5, 4, 3, pixels).double()
    rows, noise = torch.rand(7, 5).round().double(), torch.randn(7, 3).double()
    mean, log_variance = vae.encoder(rows).chunk(2, -1)
    posterior = Normal(mean, log_variance.exp().sqrt())
    decoded = vae.decoder(mean + noise * posterior.stddev)
    if pixels:
        likelihood = Bernoulli(logits=decoded).log_prob(rows)
    else:
        likelihood = Normal(decoded, 1).log_prob(rows) + np.log(2 * np.pi) / 2
    expected = kl_divergence(posterior, Normal(0, 1)).sum(-1) - likelihood.sum(-1)
    assert_same(vae.negative_elbo(rows, noise), expected)
    assert_same(vae.codes(rows), mean)


def test_k_means_runs_within_each_class_and_favours_the_nearest_centre():
    codes = torch.tensor([[-0.1], [0.1], [0.9], [1.1], [9.0], [9.0], [7.0], [7.0]])
    clusters, label = Clusters(2, 2, 1), torch.arange(8) // 4
    clusters.fit(codes, label, "kmeans", seed=0)
    assert_same(clusters.centres.squeeze(-1).sort().values, torch.tensor([[0.0, 1], [7, 9]]), 1e-6)
    nearest = (clusters.centres[1, :, 0] - 7).abs().argmin()
    assert clusters(codes, label)[7, nearest].item() == pytest.approx(1 / (1 + np.exp(-4)))


def test_the_mixtures_weights_are_its_posterior():
    torch.manual_seed(0)
    codes = torch.cat([torch.randn(80, 2), 0.3 * torch.randn(20, 2) + 2]).double()
    clusters, label = Clusters(1, 2, 2).double(), torch.zeros(100, dtype=torch.int64)
    clusters.fit(codes, label, "gaussian_mixture", seed=0)
    mixture = GaussianMixture(2, covariance_type="diag", reg_covar=1e-3, random_state=0)
    mixture.fit(codes.numpy()[np.random.default_rng(0).permutation(100)])
    assert_same(clusters(codes, label).numpy(), mixture.predict_proba(codes.numpy()))


def test_clusters_are_matched_as_well_as_by_trying_every_permutation():
    torch.manual_seed(0)
    codes, scores, label = torch.randn(60, 2), torch.randn(60), torch.arange(60) % 3
    clusters = Clusters(3, 3, 2)
    clusters.fit(codes, label, "gaussian_mixture", seed=0)
    alpha, orders = clusters(codes, label), list(itertools.permutations(range(3)))
    tried = [
        disagreement(scores, alpha.gather(1, torch.tensor(choice)[label])).item()
        for choice in itertools.product(orders, repeat=3)
    ]
    clusters.align(codes, label, scores)
    assert disagreement(scores, clusters(codes, label)).item() == pytest.approx(max(tried))
    assert tried[0] < 0.9 * max(tried)


def test_each_player_gets_the_gradient_of_its_own_objective(features):
    loop = make_loop(ail(**{"lambda": 3.0}), features)
    loop.run()
    method, (step, forward) = loop.learner.method, next(loop.batches(3, range(1)))
    logits, alpha = step.logits(), method.alpha(step)
    losses = torch.nn.functional.cross_entropy(logits, step.label, reduction="none")
    slope = (torch.autograd.grad(losses.sum(), logits, create_graph=True)[0] * logits).sum(-1)
    learner = mean_risk(losses, alpha) + 3 * squared_gradient(slope, alpha, whole_split=False)
    adversary = sum((alpha[:, t] * slope).mean() ** 2 for t in range(2))
    model, encoder = [*loop.learner.model.parameters()], [*method.vae.encoder.parameters()]
    expected = torch.autograd.grad(learner, model, retain_graph=True)
    expected += torch.autograd.grad(-adversary, encoder)
    assert_same(loop.backward(loop.stages[3], step, forward), learner.detach())
    assert_same([parameter.grad for parameter in model + encoder], list(expected))
    assert all(parameter.grad.any() for parameter in encoder), "no gradient reaches the VAE"


@pytest.mark.parametrize("penalty", ["irm", "vrex"])
def test_the_adversary_nears_the_worst_possible_split(penalty, features):
    def reached(adversarial):
        entry = {"adversary_steps": 50, "adversary_lr": 0.003, "adversary_batch_size": 240}
        entry |= {"latents": 4, "vae_width": 64, "penalty": penalty, "adversarial": adversarial}
        training, optimizer = {"steps": 2, "batch_size": "full"}, {"lr": 0.5, "weight_decay": 0}
        loop = make_loop(ail(training, **entry, warmup=15, optimizer=optimizer), features)
        loop.run()
        method, step = loop.learner.method, next(loop.batches(3, range(1)))[0]
        scores = method.warm_scores[step.rows]
        by_sign = scores.clamp_min(0).mean() ** 2 + scores.clamp_max(0).mean() ** 2
        return disagreement(scores, method.alpha(step)) / by_sign

    assert reached(adversarial=False) < 0.2
    assert 0.5 < reached(adversarial=True) <= 1


def test_trials_share_a_vae_and_offset_it_themselves(features, tmp_path):
    context = JobContext(shared_stages=Folder.at(tmp_path))
    later = {"beta": 0.25, "clusters": 3, "lambda": 2.0, "adversarial": False}
    first = trace(make_loop(ail(), features, context=context))
    second = trace(make_loop(ail(**later), features, context=context))
    assert stages_run(first) == {"vae", "warmup", "adversary", "train"}
    assert stages_run(second) == {"warmup", "train"}
    alone = trace(make_loop(ail(**later), features))
    assert_same(second, {key: alone[key] for key in second}, 0)
    (file,) = tmp_path.iterdir()
    pretrained = under("0", safetensors.torch.load_file(file))
    assert_same(under("method.vae", second), {key: v + 0.25 for key, v in pretrained.items()}, 0)
    for other in (ail(vae_steps=5), ail(training={"seed": 1})):
        assert "vae" in stages_run(trace(make_loop(other, features, context=context)))
    other_data = write_dataset(feature_source(seed=1), Folder.at(tmp_path / "other"))
    assert "vae" in stages_run(trace(make_loop(ail(), other_data, context=context)))


@pytest.mark.parametrize("clustering", ["kmeans", "gaussian_mixture"])
@pytest.mark.parametrize(("rows", "penalty"), [(1, "irm"), (2, "vrex"), (3, "irm")])
def test_empty_clusters_and_tiny_batches_give_no_nan(clustering, rows, penalty, tmp_path):
    source = feature_source()
    train = source.rows[0].inputs["features"]
    train[:] = 100 * train[np.arange(len(train)) % 2]  # Two distinct rows, for five clusters.
    training = {"batch_size": rows, "precision": "float32"}
    trial = ail(training, clusters=5, clustering=clustering, penalty=penalty, beta=0.003)
    loop = make_loop(trial, write_dataset(source, Folder.at(tmp_path)))
    assert all(value.isfinite().all() for value in trace(loop).values())
    assert len(loop.learner.method.findings(loop.whole).environment.unique()) < 5


def test_the_vae_can_read_another_view(tmp_path):
    source = feature_source()
    for rows in source.rows:
        rows.inputs["other"] = np.stack([rows.attribute * 7.0, np.ones(len(rows.name))], 1)
    inputs = Inputs(kind="features", views={"features": (8,), "other": (2,)})
    described = Source(source.description.model_copy(update={"inputs": inputs}), source.rows)
    data = write_dataset(described, Folder.at(tmp_path / "data"))
    loop = make_loop(ail(view="other"), data)
    loop.run()
    labels, found = data.labels("train"), loop.learner.method.findings(loop.whole)
    assert len(set(zip(labels.group, found.environment.tolist(), strict=True))) == 4
    assert len(set(zip(labels.label, found.environment.tolist(), strict=True))) == 4
    with pytest.raises(
        UserError, match=r"Unknown view 'othr' in methods.ail. Did you mean 'other'"
    ):
        tune_here({"data": data.folder.uri, "methods": {"ail": {"view": "othr"}}}, tmp_path / "run")


@pytest.mark.parametrize(("kind", "width"), [("pixels", 3 * 8 * 8), ("images", 3 * 16 * 16)])
def test_under_a_cnn_the_vae_reads_the_raw_image(kind, width, tmp_path):
    digits = read_benchmark("digits", None, {"train_rows": 1700})
    data = make_images(tmp_path) if kind == "images" else write_dataset(digits, Folder.at(tmp_path))
    training = {"steps": 2, "batch_size": 2, "evaluations": 1, "precision": "float32"}
    loop = make_loop(ail(training, model={"name": "cnn", "width": 1}), data)
    assert loop.run().outcomes[0].status == "complete"
    seen = loop.whole.map(lambda share: loop.learner.method.view(share, loop.learner.model))
    colours = data.inputs("train", np.arange(8)).mean((2, 3)) / 255
    assert seen.shape[1] == width
    assert seen[:8].view(8, 3, -1).mean(-1).numpy() == pytest.approx(colours, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("view", [None, "mean_token"])
def test_it_fine_tunes_a_text_encoder_while_the_vae_reads_it_frozen(view, tmp_path):
    model, data = {"name": make_bert(tmp_path / "bert", 0.1)}, make_text(tmp_path / "text")
    loop = make_loop(ail(model=model, view=view), data)
    before = loop.whole.features(view)
    assert loop.run().outcomes[0].status == "complete"
    assert not torch.allclose(loop.whole.features(view), before)
    standardised = (before - before.mean(0)) / before.std(0, correction=0)
    assert_same(loop.learner.method.view.vectors, standardised)
    entry = SMALL | {"model": model, "view": view, "training": {"steps": 4, "batch_size": 8}}
    experiment = {"data": data.folder.uri, "search": {"trials": 2, "seeds": 1}}
    results = tune_here(experiment | {"methods": {"ail": entry}}, tmp_path / "run")
    assert sum(found["n"] for found in results["methods"]["ail"]["findings"]["environments"]) == 24


def test_more_clusters_than_a_class_has_rows_is_refused_by_name(tmp_path):
    source = feature_source()
    source.rows[0].label[:] = np.arange(240) < 5
    data = write_dataset(source, Folder.at(tmp_path / "data"))
    with pytest.raises(UserError, match=r"9 clusters in the class 'class 1', which has 5 .* at 5"):
        tune_here({"data": data.folder.uri}, tmp_path / "run", ["ail"])
    assert make_loop(ail(clusters=5), data).run().outcomes[0].status == "complete"
