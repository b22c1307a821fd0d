import json

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import transforms

from vpcca import likelihoods, priors
from vpcca.saving.codec import NotData, decode, encode


def round_trip(value):
    tensors = {}
    return decode(json.loads(json.dumps(encode(value, tensors), allow_nan=False)), tensors, {})


atoms = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
keys = st.integers() | st.sampled_from(["object", "tensor", "own"])
values = st.recursive(atoms, lambda v: st.lists(v) | st.tuples(v, v) | st.dictionaries(keys, v))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(values)
def test_plain_values_come_back_equal(value):
    assert round_trip(value) == value


def after_use(prior):
    prior.probs, prior.logits  # noqa: B018 (each is cached once it is computed)
    return prior


@pytest.mark.parametrize(
    "prior",
    [
        dist.StudentT(4.0),
        dist.Laplace(torch.zeros(3), 2.0).to_event(1),
        dist.Normal(0.0, 1.0).expand([2, 3]),
        dist.LogNormal(0.0, 0.5),
        dist.HalfCauchy(0.1),
        dist.InverseGamma(2.0, 3.0),
        dist.Beta(2.0, 5.0),
        dist.Uniform(-1.0, 3.0),
        dist.SoftLaplace(0.0, 1.0),
        dist.MultivariateNormal(torch.zeros(2), torch.tensor([[2.0, 1], [1, 3]])),
        dist.MultivariateStudentT(4.0, torch.zeros(2), torch.eye(2)),
        dist.MixtureSameFamily(
            after_use(dist.Categorical(torch.tensor([0.2, 0.8]))),
            dist.Normal(torch.tensor([-1.0, 1]), 0.3),
        ),
        dist.TransformedDistribution(dist.Normal(0.0, 1.0), [transforms.AffineTransform(1.0, 2.0)]),
        dist.FoldedDistribution(dist.StudentT(3.0)),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_pyro_distributions_keep_their_class_and_density(prior):
    loaded, draws = round_trip(prior), prior.sample((20,))
    assert type(loaded) is type(prior)
    torch.testing.assert_close(loaded.log_prob(draws), prior.log_prob(draws))


def test_shipped_priors_and_likelihoods_are_data():
    sparse = priors.ARD(), priors.NonNegative(), priors.Horseshoe(0.3), priors.SpikeAndSlab()
    for value in (likelihoods.StudentT(7.0), priors.GaussianMixture(3), *sparse):
        assert round_trip(value) == value


def test_column_names_of_any_type_and_generators_come_back():
    for index in (pd.Index(["a", 1, 2.5]), pd.MultiIndex.from_product([["a"], [1, 2]])):
        pd.testing.assert_index_equal(round_trip(index), index)
    assert round_trip(np.random.RandomState(3)).rand() == np.random.RandomState(3).rand()


def test_code_is_not_data():
    class Normal(dist.Normal):
        pass

    for value in (Normal(0.0, 1.0), lambda shape: None, torch.nn.Linear(1, 1)):
        with pytest.raises(NotData):
            encode(value, {})


@pytest.mark.parametrize("name", ["builtins.dict", "pyro.torch", "vpcca.Views"])
def test_a_class_outside_the_allow_list_is_not_built(name):
    with pytest.raises(ValueError, match="not on the allow-list"):
        decode({"object": [name, {"dict": []}]}, {}, {})
