"""Plots of a fit and its data. Each draws on ``ax``, or on a new figure, and returns the axes."""

from vpcca.plots.factors import correlations, top_loadings, variance_explained
from vpcca.plots.images import cross_view_draws, reconstructions, swaps
from vpcca.plots.missing import missing_data
from vpcca.plots.predictive import calibration, predictive_check
from vpcca.plots.priors import prior_posterior
from vpcca.plots.scatter import latents, tsne
from vpcca.plots.style import off_screen
from vpcca.plots.training import training_curve

__all__ = [
    "calibration",
    "correlations",
    "cross_view_draws",
    "latents",
    "missing_data",
    "off_screen",
    "predictive_check",
    "prior_posterior",
    "reconstructions",
    "swaps",
    "top_loadings",
    "training_curve",
    "tsne",
    "variance_explained",
]
