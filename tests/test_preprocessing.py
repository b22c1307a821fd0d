import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vpcca.preprocessing import normalise_contrast

SURFACES = np.random.default_rng(0).uniform(0.5, 1, (2, 24, 24))


@given(st.floats(0, 2 * np.pi), st.floats(0.3, 1))
def test_a_surface_looks_the_same_under_another_light(angle, brightness):
    y, x = np.mgrid[-1:1:24j, -1:1:24j]
    light = brightness * (0.6 + 0.25 * (np.cos(angle) * x + np.sin(angle) * y))
    lit, plain, other = normalise_contrast([light * SURFACES[0], *SURFACES]).reshape(3, -1)
    assert np.corrcoef(lit, plain)[0, 1] > 0.98
    assert abs(np.corrcoef(lit, other)[0, 1]) < 0.2
    assert lit.std() == pytest.approx(1, abs=0.1)


def test_each_image_and_channel_is_treated_alone_whatever_its_type():
    pixels = np.uint8(255 * SURFACES)
    alone = normalise_contrast(pixels[:1] / 255)[0]
    np.testing.assert_allclose(normalise_contrast(pixels)[0], alone, atol=1e-4)
    np.testing.assert_allclose(normalise_contrast(pixels[None])[0, 0], alone, atol=1e-4)


def test_a_flat_image_is_zero_and_a_missing_one_stays_missing():
    flat, missing = normalise_contrast([np.zeros((5, 5)), np.full((5, 5), np.nan)])
    np.testing.assert_allclose(flat, 0, atol=1e-3)
    assert np.isnan(missing).all()


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (SURFACES[0], "3 or 4 axes"),
        (255 * SURFACES, r"in \[0, 1\]"),
        (np.where(SURFACES > 0.99, np.nan, SURFACES), "some pixels missing"),
    ],
)
def test_what_cannot_be_normalised_is_refused_with_its_cause(images, cause):
    with pytest.raises(ValueError, match=cause):
        normalise_contrast(images)
