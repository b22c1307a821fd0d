"""The priors that vpcca ships. Any Pyro distribution is a prior too."""

from vpcca.model.mixture import GaussianMixture
from vpcca.model.sparse_priors import ARD, GammaPrecision, Horseshoe, NonNegative, SpikeAndSlab

__all__ = ["ARD", "GammaPrecision", "GaussianMixture", "Horseshoe", "NonNegative", "SpikeAndSlab"]
