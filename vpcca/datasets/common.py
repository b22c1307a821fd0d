"""What the data sets come in, and where local copies lie."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from vpcca.data import Views


class Labelled(NamedTuple):
    """Views, and the labels that judge a fit but never enter one."""

    views: Views
    labels: np.ndarray


class LabelledTables(NamedTuple):
    """Views that are tables, and a table of labels with the same rows."""

    views: Views
    labels: pd.DataFrame


class Splits(NamedTuple):
    train: Labelled
    validation: Labelled
    test: Labelled


def data_folder() -> Path:
    """The folder of local data sets that the environment variable ``VPCCA_DATA`` names."""
    if not os.environ.get("VPCCA_DATA"):
        raise FileNotFoundError("Set VPCCA_DATA to the folder that holds the data sets.")
    return Path(os.environ["VPCCA_DATA"])
