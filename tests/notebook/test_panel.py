import os
import pickle
import time

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.sparse import csr_matrix

import vpcca
from vpcca import DeepPCCA, SparsePCCA, Views, explore
from vpcca.panel import cards, sending
from vpcca.panel.families import Choice, sites_of
from vpcca.panel.worker import Job

QUIET = {"progress": False, "random_state": 0}
ODD = "<i>$b$ 2"  # a view's name that is no identifier, and must stay text


@pytest.fixture(scope="module")
def split():
    rng = np.random.default_rng(0)
    phi = rng.choice([-3, 3], (200, 2)) + 0.4 * rng.normal(size=(200, 2))
    views = Views(
        {v: phi @ rng.normal(size=(2, 6)) + rng.normal(size=(200, 6)) for v in ["a", ODD]}
    )
    return views[:150], views[150:]


@pytest.fixture(scope="module")
def deep(split):
    return DeepPCCA(2, 0, max_epochs=2, **QUIET).fit(split[0])


@pytest.fixture(scope="module")
def sparse(split):
    return SparsePCCA(**QUIET).fit(split[0])


def test_data_on_disk_reaches_the_worker_by_name(tmp_path):
    anndata = pytest.importorskip("anndata")
    cells = np.random.default_rng(0).normal(size=(100, 400))
    np.save(tmp_path / "x.npy", cells)
    anndata.AnnData(csr_matrix(cells[:, 7::2])).write_h5ad(tmp_path / "x.h5ad")
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")[:, 7:][:, ::2]
    views = Views([mapped, anndata.read_h5ad(tmp_path / "x.h5ad", backed="r")])[10:]
    request = sending.dumps(views)
    assert len(request) < mapped.nbytes / 10
    for view in pickle.loads(request).stored.values():
        np.testing.assert_array_equal(view.cells(slice(None)), cells[10:, 7::2])


def test_the_code_makes_the_chosen_fit_and_the_scores_are_those_of_compare(deep, split):
    train, test = split
    panel = explore(deep, train, held_out=test)
    assert panel.wait().code == "deep"
    panel.refit("phi", "Gaussian mixture", n_components=4)
    panel.refit(f"eps_{ODD}", "Student-t", df=3, scale=2).wait()

    assert panel.code == (
        "deep.with_priors(phi=vpcca.priors.GaussianMixture(n_components=4), "
        f"**{{'eps_{ODD}': dist.StudentT(df=3.0, loc=0.0, scale=2.0)}}).fit(train)"
    )
    again = eval(panel.code, {"vpcca": vpcca, "dist": dist, "deep": deep, "train": train})
    np.testing.assert_allclose(again.transform(test), panel.fit.transform(test), atol=1e-5)
    table = vpcca.compare(dict(enumerate(panel.fits)), test).sort_index()
    np.testing.assert_allclose(panel.scores.log_likelihood, table.log_likelihood, rtol=1e-6)
    assert deep.priors is None

    page = panel._repr_mimebundle_()["text/html"]
    assert page.count("<img") == 3
    assert "better" in page
    assert "<i>" not in page

    panel._chosen.value = 1
    assert panel.wait().fit is panel.fits[1]
    assert "eps_" not in panel.code


def test_without_held_out_rows_a_twin_is_scored_on_rows_it_never_saw(split):
    views, dose = split[0], np.linspace(0, 1, 150)
    fit = SparsePCCA(**QUIET).fit(views, covariates=dose)
    panel = explore(fit, views, dose).refit("noise", "Gamma precision", shape=50).wait()
    assert panel.code.endswith("GammaPrecision(shape=50.0)).fit(views, covariates=dose)")

    held = np.random.default_rng(0).permutation(150) < 30
    seen, unseen = Views(views, dose)[~held], Views(views, dose)[held]
    twin = SparsePCCA(**QUIET).fit(seen)
    changed = twin.with_priors(noise=vpcca.priors.GammaPrecision(50.0)).fit(seen)
    expected = [twin.score(unseen), changed.score(unseen)]
    assert panel.scores.log_likelihood.tolist() == pytest.approx(expected)
    assert panel.fit.schema_.view("a").center == pytest.approx(views["a"].mean(0))


def test_a_running_fit_leaves_this_process_alone_and_stops(split):
    train, test = split
    fit = SparsePCCA(**QUIET).fit(train).set_params(max_iter=10**9, tol=0.0, method="nuts")
    panel = explore(fit, train, held_out=test).wait()
    generator, parameters = torch.get_rng_state(), set(pyro.get_param_store().keys())
    with pyro.poutine.trace() as listening:
        panel.refit("loadings", "ARD")
        while "Refitting: step" not in panel._status.value:
            assert panel._running.locked(), panel._status.value
            time.sleep(0.02)
    assert not listening.trace.nodes
    assert torch.equal(torch.get_rng_state(), generator)
    assert set(pyro.get_param_store().keys()) == parameters

    panel.stop()
    assert len(panel.wait().fits) == 1
    assert "Stopped" in panel._status.value
    assert not panel._refit.disabled


def test_a_refused_prior_is_shown_and_the_panel_goes_on(split):
    train, test = split
    panel = explore(SparsePCCA(method="variational", **QUIET).fit(train), train, held_out=test)
    with pytest.raises(RuntimeError, match="cannot serve a prior on 'loadings'"):
        panel.refit("loadings", "Horseshoe").wait()
    assert "cannot serve" in panel._status.value
    assert len(panel.refit("loadings", "ARD", rate=0.1).wait().fits) == 2
    with pytest.raises(ValueError, match="Unknown site 'phi'"):
        panel.refit("phi", "Normal")
    with pytest.raises(ValueError, match="runs from 1 to 30"):
        panel.refit("factors", "Student-t", df=100)


def test_the_published_model_is_refitted_with_no_score(split):
    fit = DeepPCCA.as_published(2, 0, max_epochs=1, **QUIET).fit(split[0])
    panel = explore(fit, split[0]).refit("phi", "Normal", scale=10).wait()
    assert panel.scores.empty
    assert "is the published model" in panel._table.value
    assert panel._pictures.value.count("<img") == 2


def test_a_fit_that_cannot_be_scored_is_kept(split):
    views = split[0]
    rare = np.where(np.random.default_rng(0).permutation(150) == 0, "rare", "usual")  # held out
    views = vpcca.Views({**vpcca.Views(views), "kind": rare})
    fit = SparsePCCA(likelihoods={"kind": "categorical"}, max_iter=20, **QUIET).fit(views)
    panel = explore(fit, views).refit("loadings", "ARD", rate=0.1).wait()
    assert panel.fit.priors == {"loadings": vpcca.priors.ARD(rate=0.1)}
    assert "This fit has no score." in panel._pictures.value


def test_training_rows_are_refused_as_held_out(sparse, split):
    with pytest.raises(ValueError, match="rows that the fit trained on"):
        explore(sparse, split[0], held_out=split[0])
    mice = vpcca.datasets.nutrimouse().views
    with pytest.raises(ValueError, match="'mouse_30' are in both"):
        explore(SparsePCCA(**QUIET).fit(mice[:30]), mice[:30], held_out=mice[29:])
    with pytest.raises(ValueError, match="'a' are absent"):
        explore(sparse, split[0].drop("a"))


@pytest.mark.parametrize("kind", ["deep", "sparse"])
def test_every_slider_position_gives_a_prior_that_the_estimator_takes(kind, request):
    fit = request.getfixturevalue(kind)
    for name, site in sites_of(fit).items():
        for family in site.families.values():
            for end in range(3):
                choice = Choice(family, {k: span[end] for k, span in family.parameters.items()})
                fit.with_priors(**{name: eval(choice.code, {"vpcca": vpcca, "dist": dist})})
                assert "nan" not in cards.sketch(choice)


def test_a_worker_takes_local_code_that_prints_and_reports_its_own_death():
    def chatty(report, number):
        print("noise on standard output")
        report("halfway", 0.5)
        return number + 1

    reports = []
    job = Job(lambda *progress: reports.append(progress))
    assert job.call(chatty, 1) == 2
    assert reports == [("halfway", 0.5)]
    with pytest.raises(RuntimeError, match="ended with status 3"):
        job.call(lambda report: os._exit(3))
