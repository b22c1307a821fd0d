"""The priors that vpcca ships. Any Pyro distribution is a prior too."""

from vpcca.model.mixture import GaussianMixture

__all__ = ["GaussianMixture"]
