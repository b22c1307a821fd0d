import numpy as np
import pandas as pd
import pytest

from vpcca.data import Schema

INDEX = pd.Index([f"s{i}" for i in range(60)])
VIEWS = {"x": pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), INDEX)}
TABLE = pd.DataFrame({"age": np.linspace(20, 80, 60), "batch": list("ABC") * 20}, INDEX)


def test_numbers_are_standardised_and_labels_coded_and_centred():
    schema = Schema.learn(VIEWS, TABLE)
    assert schema.covariate_names == ["age", "batch=B", "batch=C"]
    age = (TABLE.age - 50) / TABLE.age.std(ddof=0)
    expected = np.c_[age, (TABLE.batch == "B") - 1 / 3, (TABLE.batch == "C") - 1 / 3]
    for covariates in (TABLE, TABLE.iloc[::-1, ::-1], TABLE.to_numpy(), TABLE.to_dict("list")):
        np.testing.assert_allclose(schema(VIEWS, covariates).covariates, expected, atol=1e-6)
    one_row = schema({"x": VIEWS["x"].iloc[[5]]}, TABLE).covariates
    np.testing.assert_allclose(one_row, expected[[5]], atol=1e-6)
    assert not schema.blank(4).batch().covariates.any()


def test_batches_coded_as_numbers_each_get_their_own_effect():
    codes = np.arange(60) % 4
    schema = Schema.learn(VIEWS, codes)
    design = schema(VIEWS, codes).covariates.numpy()
    effect = np.array([5.0, -3, 9, -11])[codes]
    np.testing.assert_allclose(design @ np.linalg.lstsq(design, effect)[0], effect, atol=1e-4)
    with pytest.warns(UserWarning, match="never saw.*fit it as a category"):
        assert schema(VIEWS, codes + 0.5).covariates.isfinite().all()


def test_a_constant_covariate_has_no_term():
    assert Schema.learn(VIEWS, TABLE.assign(age=0.1, batch="A")).n_covariates == 0


@pytest.mark.parametrize(
    ("covariates", "message"),
    [
        (None, "has the covariates 'age', 'batch'"),
        (TABLE[1:], "lack the rows 's0'"),
        (TABLE.to_numpy()[1:], "59 rows, not 60"),
        (TABLE.to_numpy()[:, 0], "2 covariates, but 1"),
        (TABLE.rename(columns={"age": "Age"}), "lacks the columns 'age'.*unknown columns 'Age'"),
        (TABLE.replace(20.0, np.inf), "'age' holds inf"),
        (TABLE.assign(age="old"), "'age' holds 'old'"),
    ],
)
def test_wrong_covariates_for_new_rows_are_refused(covariates, message):
    with pytest.raises(ValueError, match=message):
        Schema.learn(VIEWS, TABLE).read(VIEWS, covariates)


@pytest.mark.parametrize(
    ("covariates", "message", "at_mean"),
    [
        (TABLE.replace("C", "D"), "'batch' holds 'D'.*'A', 'B', 'C'", np.s_[2::3, 1:]),
        (TABLE.replace(20.0, np.nan), "'age' is missing for the rows 's0'", np.s_[0, 0]),
        (TABLE.convert_dtypes().replace("A", pd.NA), "'batch' is missing", np.s_[::3, 1:]),
        (TABLE[["batch"]], "'age' is missing", np.s_[:, 0]),
    ],
)
def test_missing_values_and_new_levels_stand_at_the_mean(covariates, message, at_mean):
    schema = Schema.learn(VIEWS, TABLE)
    expected = schema(VIEWS, TABLE).covariates.numpy()
    expected[at_mean] = 0
    with pytest.warns(UserWarning, match=message):
        np.testing.assert_array_equal(schema(VIEWS, covariates).covariates, expected)


def test_a_fit_learns_from_the_covariate_values_that_it_has():
    holed = TABLE.reindex(INDEX[10:]).reindex(INDEX)
    whole = Schema.learn({"x": VIEWS["x"][10:]}, holed)
    assert Schema.learn(VIEWS, holed).covariates == whole.covariates
    with pytest.raises(ValueError, match="'age' is missing in every row"):
        Schema.learn(VIEWS, TABLE.assign(age=np.nan))


def test_unexpected_unlabelled_and_identifying_covariates_are_refused():
    with pytest.raises(ValueError, match="the fit has none"):
        Schema.learn(VIEWS).read(VIEWS, TABLE)
    with pytest.raises(ValueError, match="no one order"):
        Schema.learn({**VIEWS, "y": VIEWS["x"][::-1]}, TABLE.to_numpy())
    with pytest.raises(ValueError, match="holds 'unknown'"):
        Schema.learn(VIEWS, [*range(19), "unknown"] * 3)
    with pytest.raises(ValueError, match="60 different labels"):
        Schema.learn(VIEWS, INDEX.to_series())
