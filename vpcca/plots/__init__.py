"""Plots of a fit and its data. Each draws on ``ax``, or on a new figure, and returns the axes."""

from vpcca.plots.priors import prior_posterior
from vpcca.plots.style import off_screen
from vpcca.plots.training import training_curve

__all__ = ["off_screen", "prior_posterior", "training_curve"]
