"""The text and HTML of a fit, and its report."""

import base64
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest

import vpcca
from vpcca.pages import fit_html, fit_text, sections

MARKUP = '<i class="x">a & b</i>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts, self.images = set(), [], {}
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "img":
            self.images[dict(attributes)["alt"]] = dict(attributes)["src"]

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A report's page, with the pictures left undrawn to save time."""
    monkeypatch.setattr(sections.Figure, "savefig", lambda *_, **__: None)
    return lambda fit, views, **more: Page(
        vpcca.report(fit, views, tmp_path / "report.html", **more).read_text("utf-8")
    )


def test_the_text_shows_views_likelihoods_and_priors(fitted, views):
    settings = {"likelihoods": {"rna": "student_t"}, "priors": {"phi": dist.Laplace(0.0, 0.1)}}
    lines = [
        " ".join(line.split()) for line in fit_text(fitted("deep", views, **settings)).split("\n")
    ]
    assert lines[0].startswith("2 shared and 2 private latents")
    assert lines[1:5] == [
        "views rna 12 features, StudentT(df=4)",
        "protein 8 features, Normal",
        "priors phi Laplace(loc=0, scale=0.1)",
        "eps_rna Normal(loc=0, scale=1)",
    ]


def test_the_html_shows_what_a_sparse_fit_found(sparse):
    texts = Page(fit_html(sparse)).texts
    assert "3 active factors; method variational; converged" in texts
    row = texts.index("factor2")
    assert texts[row + 1 : row + 3] == [f"{x:.1%}" for x in sparse.variance_explained_.iloc[1]]
    assert texts[texts.index("loadings") + 1].startswith("ARD(")


def test_an_estimator_has_html_before_its_fit():
    def my_prior(shape):
        return dist.Normal(0.0, 1.0)

    estimator = vpcca.DeepPCCA(priors={"phi": my_prior})
    assert {"not fitted", "phi", "my_prior"} <= set(Page(fit_html(estimator)).texts)
    assert fit_text(estimator) == ""


def test_the_summary_does_not_load_matplotlib():
    code = "import sys, vpcca.pages; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_report_is_self_contained_and_keeps_names_as_text(fitted, views, tmp_path):
    named = {MARKUP: views["rna"].add_prefix(MARKUP), "protein": views["protein"]}
    covariates = pd.DataFrame({MARKUP: np.arange(150.0)}, views["rna"].index)
    fit = fitted("sparse", vpcca.Views(named, covariates), n_factors=1)
    html = vpcca.report(fit, named, tmp_path / "fit.html", covariates).read_text("utf-8")
    page = Page(html)
    assert MARKUP in page.texts
    assert f"Predictive check of {MARKUP}" in page.images
    assert not page.tags & {"i", "script", "link", "a"}
    assert "url(" not in html
    for source in page.images.values():
        assert base64.b64decode(source.removeprefix("data:image/png;base64,"))[1:4] == b"PNG"
    for check in vpcca.diagnose(fit, named, covariates).checks.values():
        assert check.message in page.texts


@pytest.mark.parametrize("kind", ["sparse", "deep", "published"])
def test_a_report_has_the_image_grids_that_the_model_can_make(picture_fits, pictures, report, kind):
    titles = report(picture_fits[kind], vpcca.Views(pictures)[:12]).images
    assert {"Reconstructions", "Shared and private in grey"} <= set(titles)
    assert ("grey, drawn from the other views" in titles) == (kind != "published")


@pytest.mark.parametrize("kind", ["sparse", "deep"])
def test_a_report_of_counts_and_labels(fitted, views, report, kind):
    mixed = {"counts": views["rna"].abs().round()[:30], "labels": views["protein"][:30] > 500}
    likelihoods = {"counts": "negative_binomial", "labels": "categorical"}
    short = {"max_iter": 20} if kind == "sparse" else {}
    page = report(fitted(kind, mixed, likelihoods=likelihoods, **short), mixed)
    assert {"Predictive check of counts", "Predictive check of labels"} <= set(page.images)
    assert {"NegativeBinomial", "Categorical"} <= set(page.texts)


def test_a_report_of_one_view_of_noise_says_that_nothing_was_found(fitted, report):
    noise = {"noise": np.random.default_rng(0).normal(size=(200, 10))}
    page = report(fitted("sparse", noise), noise)
    assert any(text.startswith("No factor is active") for text in page.texts)
    assert "Calibration of imputed cells" in page.images


def test_a_report_that_fails_leaves_the_old_file(sparse, views, tmp_path):
    path = tmp_path / "report.html"
    path.write_text("old")
    with pytest.raises(ValueError, match="no view 'dna'"):
        vpcca.report(sparse, {"dna": views["rna"]}, path)
    with pytest.raises(ValueError, match=r"ends in \.html"):
        vpcca.report(sparse, views, tmp_path / "fit.vpcca")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
