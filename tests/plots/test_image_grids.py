import numpy as np
import pytest
from numpy.testing import assert_allclose

from vpcca import Views, plots
from vpcca.plots.images import HOLE


def tiles(ax, n_columns):
    """(rows, columns, height, width, RGBA)"""
    images = np.array([image.get_array() for image in ax.images])
    return images.reshape(-1, n_columns, *images.shape[1:])


def shades(images, like):
    return ((images - np.nanmin(like)) / (np.nanmax(like) - np.nanmin(like))).clip(0, 1)


@pytest.mark.parametrize("kind", ["sparse", "deep", "published"])
def test_reconstructions_are_predictions_on_the_grey_scale_of_the_data(
    picture_fits, pictures, kind
):
    fit, few = picture_fits[kind], {name: x[:3].copy() for name, x in pictures.items()}
    few["grey"][1, 2, 3] = np.nan
    grey, rebuilt, colour, _ = tiles(plots.reconstructions(fit, few), 3)
    assert_allclose(grey[1, 2, 3], HOLE)
    assert_allclose(grey[0, ..., 0], shades(few["grey"], few["grey"])[0], atol=1e-5)
    assert_allclose(rebuilt[..., 0], shades(fit.predict(few, "grey"), few["grey"]), atol=1e-5)
    expected = shades(few["colour"], few["colour"]).transpose(0, 2, 3, 1)
    assert_allclose(colour[..., :3], expected, atol=1e-5)


def test_grids_find_the_few_rows_that_have_an_image(picture_fits, pictures):
    rare = np.full_like(pictures["grey"], np.nan)
    rare[[7, 150]] = pictures["grey"][[7, 150]]
    drawn = tiles(plots.reconstructions(picture_fits["sparse"], {"grey": rare}, 2), 2)
    assert_allclose(drawn[0, ..., 0], shades(rare[[7, 150]], rare), atol=1e-5)


def test_cross_view_draws_know_what_is_shared_and_guess_the_rest(picture_fits, pictures):
    ax = plots.cross_view_draws(picture_fits["sparse"], pictures, "grey", n=8, n_draws=6)
    _, *draws, truth = tiles(ax, 8)[..., 0]
    error = np.abs(draws - truth)
    assert error[..., :2, :].mean() < 0.03
    assert error[..., 2:, :].mean() > 0.08


def test_swaps_take_the_shared_half_from_the_column_and_the_rest_from_the_row(
    picture_fits, pictures
):
    grid = tiles(plots.swaps(picture_fits["sparse"], pictures, "grey", 4), 5)[..., 0]
    top, left, mixed = grid[:1, 1:], grid[1:, :1], grid[1:, 1:]
    assert np.abs(mixed - top)[..., :2, :].max() < 0.08
    assert np.abs(mixed - left)[..., 2:, :].max() < 0.08


@pytest.mark.parametrize("kind", ["deep", "published"])
def test_a_deep_swap_with_itself_decodes_the_encoders_mean(picture_fits, pictures, kind):
    fit, few = picture_fits[kind], Views(pictures)[:3]
    grid = tiles(plots.swaps(fit, few, "grey", 3), 4)[1:, 1:, ..., 0]
    batch = fit.schema_(few)
    decoded, _ = fit.model_.decoders["grey"](fit.guide_.encode(batch).mean[:, 0], batch.covariates)
    expected = shades(fit.schema_.view("grey").restore(decoded), few["grey"])
    assert_allclose(grid[range(3), range(3)], expected, atol=0.01)
