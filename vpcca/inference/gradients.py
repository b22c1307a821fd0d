"""The gradients of one batch, which several processes share out."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from vpcca.model import ranks
from vpcca.model.batch import Batch


class Gradients:
    """Gives the weights one batch's gradients. Each process takes its own run of the rows.

    ``objective(batch)`` gives the loss and the ELBO of a row, each as if the batch were typical.
    """

    def __init__(self, objective: nn.Module, fetch: Callable[[Tensor], Batch]) -> None:
        self.objective, self.fetch = objective, fetch
        self.device = next(objective.parameters()).device
        if ranks.count() > 1:
            self.objective = DistributedDataParallel(
                objective, broadcast_buffers=False, find_unused_parameters=True
            )

    def __call__(self, positions: Tensor) -> Tensor:
        """Returns the batch's ELBO, for one row."""
        own = ranks.own(positions)
        share = len(own) / len(positions)
        with ranks.sharing(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Encountered NaN")  # the training loops handle it
            loss, elbo = self.objective(self.fetch(own).to(self.device))
            (loss * share * ranks.count()).backward()  # the processes' gradients are averaged
            return ranks.total(share * elbo)
