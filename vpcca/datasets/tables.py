"""Small tables that need no download. ``files/CREDITS.md`` says where the real ones come from."""

from __future__ import annotations

from importlib.resources import files

import numpy as np
import pandas as pd

from vpcca.data import Views
from vpcca.datasets.common import LabelledTables

MFEAT_VIEWS = {
    "fourier": "fou",
    "profiles": "fac",
    "karhunen_loeve": "kar",
    "pixels": "pix",
    "zernike": "zer",
    "morphology": "mor",
}


def nutrimouse() -> LabelledTables:
    """The livers of 40 mice (Martin et al. 2007): 120 ``"genes"`` and 21 fatty acids, ``"lipids"``.

    The labels are each mouse's ``genotype`` (wild type, or lacking PPARα) and ``diet`` (one of five
    oils).
    """
    arrays = _read("nutrimouse")
    mice = pd.Index([f"mouse_{number:02}" for number in range(1, 41)], name="mouse")
    views = {
        f"{key}s": pd.DataFrame(arrays[key], mice, arrays[f"{key}_names"], dtype=float)
        for key in ("gene", "lipid")
    }
    labels = pd.DataFrame({key: arrays[key] for key in ("genotype", "diet")}, mice)
    return LabelledTables(Views(views), labels)


def mfeat() -> LabelledTables:
    """Six views of 2,000 handwritten digits (van Breukelen et al. 1998), sorted by ``digit``.

    The views are ``"fourier"`` (76 columns), ``"profiles"`` (216), ``"karhunen_loeve"`` (64),
    ``"pixels"`` (240, which make a 16 × 15 picture), ``"zernike"`` (47) and ``"morphology"`` (6).
    """
    arrays = _read("mfeat")
    images = pd.Index([f"image_{number:04}" for number in range(2000)], name="image")
    views = {
        name: pd.DataFrame(arrays[key], images, dtype=float).add_prefix(f"{key}_")
        for name, key in MFEAT_VIEWS.items()
    }
    return LabelledTables(
        Views(views), pd.DataFrame({"digit": arrays["labels"]}, images, dtype=int)
    )


def sinusoids(random_state: int = 0) -> LabelledTables:
    """The sparse paper's toy example: views ``"a"`` and ``"b"``, each 100 rows by 20 columns.

    Each view is a random projection of a shared sinusoid and a private one, plus a faint sinusoid
    in every column and Normal noise of variance 0.01. The labels are the three true signals.
    """
    rng = np.random.default_rng(random_state)
    t = np.linspace(-1, 1, 100)
    signals = pd.DataFrame(
        {
            "shared": np.sin(2 * np.pi * t),
            "a": np.cos(np.pi**2 * t),
            "b": np.cos(2 * np.sqrt(5) * np.pi * t),
        },
        pd.Index(t, name="t"),
    )
    correlated_noise = 0.02 * np.sin(3.6 * np.pi * t)[:, None]
    views = {}
    for name in "ab":
        clean = signals[["shared", name]] @ rng.normal(size=(2, 20))
        noisy = clean + correlated_noise + rng.normal(0, 0.1, clean.shape)
        views[name] = noisy.add_prefix(f"{name}_")
    return LabelledTables(Views(views), signals)


def _read(name: str) -> dict[str, np.ndarray]:
    with files(__package__).joinpath("files", f"{name}.npz").open("rb") as file:
        return dict(np.load(file))
