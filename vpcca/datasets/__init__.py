"""Data sets with several views, for examples and benchmarks."""

from vpcca.datasets.common import Labelled, Splits, data_folder
from vpcca.datasets.digits import noisy_digits, noisy_mnist

__all__ = ["Labelled", "Splits", "data_folder", "noisy_digits", "noisy_mnist"]
