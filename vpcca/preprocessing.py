"""Steps before a fit, for when the views share something that is of no interest."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter

from vpcca.estimators.checks import check_positive

BLACK_LEVEL = 1 / 128  # of white: the logarithm would magnify a dark pixel's noise without end
MIN_CONTRAST = 0.01


def normalise_contrast(images: ArrayLike, width: float = 1.0) -> np.ndarray:
    """Take the lighting out of images, (rows, height, width) or (rows, channels, height, width).

    Light multiplies a surface's colour and varies slowly. So this takes logarithms, subtracts a
    Gaussian blur of ``width`` pixels, and divides by the local contrast that is left. Pixels are
    ``uint8``, or floats in [0, 1]. An image that is all NaN stays so, as a missing view.
    """
    check_positive("width", width)
    pixels = np.asarray(images)
    pixels = pixels.astype(np.float32) / (255 if pixels.dtype == np.uint8 else 1)
    if pixels.ndim not in (3, 4):
        raise ValueError(f"Images need 3 or 4 axes, rows first, but their shape is {pixels.shape}.")
    if (pixels < 0).any() or (pixels > 1).any():
        raise ValueError("Pixels must be uint8, or floats in [0, 1]. Divide them by white's value.")
    holes = np.isnan(pixels)
    if (holes.any((-2, -1)) != holes.all((-2, -1))).any():
        raise ValueError("An image has some pixels missing, and a blur would spread the holes.")
    brightness = np.log(pixels + BLACK_LEVEL)
    detail = brightness - gaussian_filter(brightness, width, axes=(-2, -1))
    contrast = gaussian_filter(detail**2, 2 * width, axes=(-2, -1))
    return np.asarray(detail / np.sqrt(contrast + MIN_CONTRAST**2))
