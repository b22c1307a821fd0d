"""Data sets with several views, for examples and benchmarks."""

from vpcca.datasets.common import Labelled, LabelledTables, Splits, data_folder
from vpcca.datasets.digits import mnist_usps, noisy_digits, noisy_mnist
from vpcca.datasets.tables import mfeat, nutrimouse, sinusoids

__all__ = [
    "Labelled",
    "LabelledTables",
    "Splits",
    "data_folder",
    "mfeat",
    "mnist_usps",
    "noisy_digits",
    "noisy_mnist",
    "nutrimouse",
    "sinusoids",
]
