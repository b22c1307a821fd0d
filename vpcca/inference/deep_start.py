"""Where the deep model's weights start, given a sample of the training rows."""

from __future__ import annotations

import torch
from sklearn import mixture
from torch import Tensor

from vpcca.guides import holes
from vpcca.guides.deep import DeepGuide
from vpcca.guides.encoders import Encoder
from vpcca.inference.linear_start import LinearView, Principal, linear_cca, principal
from vpcca.model.batch import Batch, Observed
from vpcca.model.mixture import MIN_SCALE

DOUBT_ROWS = 256
FILLING_ROUNDS = 3
NOISE_FLOOR = 0.05


@torch.no_grad()
def start_from_data(guide: DeepGuide, sample: Batch, linear: bool) -> None:
    """Set intercepts, input scales and covariate effects; with ``linear``, all the linear maps."""
    model, tables = guide.model, {}
    for view, observed in sample.views.items():
        layout, decoder = model.layouts[view], model.decoders[view]
        working = layout.likelihood.linearise(observed)
        center, effects, spread = _regress(working, sample.covariates)
        if layout.is_image:
            center = center.mean().repeat(len(center))
        if layout.is_image or not layout.likelihood.continuous:
            # Pixels and log counts share a unit, and a rare column's own spread would make its
            # noise look like signal.
            spread = (spread**2).mean().sqrt().repeat(len(spread))
        decoder.intercept.copy_(layout.likelihood.intercept(observed))
        decoder.effects.copy_(effects)
        for encoder in guide.encoders_of(view):
            encoder.center, encoder.effects, encoder.spread = center, effects, spread
            tables[view] = _start_axes(encoder, encoder.standardised(observed, sample.covariates))
    if linear:
        maps, rho = linear_cca(list(tables.values()), model.n_shared, model.n_private)
        model.set_correlations(rho)
        for m, view in enumerate(model.views):
            _start_view(guide, view, maps[m], model.correlations[m])
    measure_doubt(guide, sample)


@torch.no_grad()
def measure_doubt(guide: DeepGuide, sample: Batch) -> None:
    """Find how much each encoder, as it now is, loses to missing cells."""
    for view, observed in sample.views.items():
        if len(rows := sample[observed.present][:DOUBT_ROWS]):
            guide.encoders[view].measure_doubt(rows.views[view], rows.covariates)


@torch.no_grad()
def start_clusters(guide: DeepGuide, phi: Tensor) -> None:
    """Put the components of a `GaussianMixture` prior where the standardised ``phi`` lie."""
    prior, ruler = guide.model.priors["phi"], guide.model.rulers["phi"]
    n_components = prior.choice.n_components
    if len(phi) < n_components:
        raise ValueError(f"{n_components} clusters need as many rows, but there are {len(phi)}.")
    found = mixture.GaussianMixture(
        n_components, covariance_type="diag", reg_covar=4 * MIN_SCALE**2, n_init=4, random_state=0
    ).fit(phi.cpu().double())
    # What the rows leave undecided about φ is spread that every component must have.
    variances = phi.new_tensor(found.covariances_) + (1 - phi.var(0, correction=0)).clamp(min=0)
    prior.set_learned(
        cluster_logits=phi.new_tensor(found.weights_).log(),
        cluster_means=ruler.restore(phi.new_tensor(found.means_)),
        cluster_scales=(ruler.spread * variances.sqrt()).clamp(min=2 * MIN_SCALE),
    )


def _start_axes(encoder: Encoder, standardised: Observed) -> Principal:
    """Give the encoder the view's principal axes. They fill the holes, which improves the axes."""
    present, mask = standardised.present, standardised.mask
    complete = standardised.values if mask is None else standardised.values[mask.all(-1)]
    n_rows = max(int(present.sum()), 1)
    for _ in range(1 if mask is None or mask[present].all() else FILLING_ROUNDS):
        view = principal(encoder.filled(standardised), present)
        n_axes, variances = len(view.variances), view.variances
        most = NOISE_FLOOR + view.column_variances.sum().item() / n_rows
        noise = holes.noise_level(complete, view.axes, variances, n_rows, most)
        encoder.axes[:, :n_axes] = view.axes
        encoder.signal[:n_axes] = variances / (variances + noise)
        # Only the strong axes are scaled to unit variance: the weak ones are mostly noise.
        encoder.axis_scales[:n_axes] = (variances + variances.mean()).sqrt()
    return view


def _start_view(guide: DeepGuide, view: str, linear: LinearView, rho: Tensor) -> None:
    model = guide.model
    encoder = guide.encoders[view]
    decoder = model.decoders[view]
    decoder.network.network.start_at(linear.decoder * encoder.spread)
    decoder.set_noise(linear.noise_variance.sqrt() * encoder.spread)
    # The intercept suits the mean count, which the latents' spread would now raise.
    deviations = len(linear.decoder) ** 0.5 * linear.decoder * encoder.spread
    decoder.intercept -= model.layouts[view].likelihood.lift(deviations, decoder.noise)
    # The mean-field variance of z_m, and the correlation with φ that it implies.
    variance = 1 / (1 + (linear.decoder**2 / linear.noise_variance).sum(1))
    shared = rho * variance[: model.n_shared]
    p = shared / (1 - rho + shared)
    bias = torch.cat([torch.zeros_like(variance), variance.expm1().log(), p.logit(eps=1e-3)])
    weight = torch.nn.functional.pad(linear.encoder, (0, len(bias) - len(variance)))
    if encoder.project:
        weight = (encoder.axes * encoder.axis_scales).T @ weight
    encoder.network.network.start_at(weight, bias)


def _regress(observed: Observed, covariates: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's intercept, covariate effects and residual spread, on its observed cells."""
    design = torch.cat([torch.ones(len(covariates), 1), covariates], 1).double()
    seen = design.new_ones(len(design), 1) if observed.mask is None else observed.mask
    products = (design[:, :, None] * design[:, None]).flatten(1)
    grams = (seen.double().T @ products).unflatten(1, (-1, design.shape[1]))
    sums = (observed.values.double().T @ design)[..., None]
    weights = torch.linalg.solve(grams + 1e-3 * torch.eye(design.shape[1]), sums)[..., 0].T
    residuals = observed.masked(observed.values - design.float() @ weights.float())
    variance = residuals.square_().sum(0) / seen.sum(0).clamp(min=1)
    spread = (variance + 1e-3 * variance.mean() + 1e-12).sqrt()
    return weights[0].float(), weights[1:].float().contiguous(), spread.float()
