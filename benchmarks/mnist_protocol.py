"""The paper's evaluation of noisy MNIST, and its dense networks.

Labels judge a fit and never enter it. The SVM's cost and the graph's degree are chosen on the
validation rows.
"""

import itertools

import numpy as np
from torch import nn

from vpcca import metrics

ONE_VIEW, BOTH_VIEWS = ["rotated"], ["rotated", "noisy"]
HEADINGS = "SVM error", "ACC", "NMI"
SVM_ROWS = 10_000
SHORT_EPOCHS = 2  # of the fits that are set beside each other
DEGREES = (5, 10, 20, 30, 50)
PIXELS, WIDTH, LATENTS = 28 * 28, 1024, 60


def representation(transform, splits, views):
    """The test rows' SVM error, cluster accuracy and NMI, on what `transform` makes of `views`."""
    train, validation, test = (
        (transform(part.views[:rows].select(views)), part.labels[:rows])
        for part, rows in zip(splits, (SVM_ROWS, None, None), strict=True)
    )

    def clustered(part, degree):
        return metrics.clustering_scores(part[1], metrics.spectral_clusters(part[0], 10, degree))

    # A sparse graph can split off a small clump, which costs a whole class. So take the densest
    # graph that is within a standard error of the best.
    accuracy = {degree: clustered(validation, degree).accuracy for degree in DEGREES}
    best = max(accuracy.values())
    margin = np.sqrt(best * (1 - best) / len(validation[1]))
    degree = max(degree for degree in DEGREES if accuracy[degree] >= best - margin)
    scores = clustered(test, degree)
    return metrics.linear_svm_error(train, test, validation), scores.accuracy, scores.nmi


def validation_error(transform, splits):
    """The validation rows' SVM error from the rotated view, by which settings are chosen."""
    parts = splits.train, splits.validation
    return metrics.linear_svm_error(
        *((transform(p.views[:SVM_ROWS].select(ONE_VIEW)), p.labels[:SVM_ROWS]) for p in parts)
    )


def dense_encoder(dropout):
    return nn.Sequential(nn.Flatten(), *_hidden_layers(PIXELS, dropout))


def dense_decoder(dropout, copies=1):
    return nn.Sequential(*_hidden_layers(LATENTS, dropout), nn.Linear(WIDTH, copies * PIXELS))


def _hidden_layers(n_in, dropout):
    """Three layers of 1,024, with dropout on every layer's input and on the next one's."""
    layers = (
        (nn.Dropout(dropout), nn.Linear(width, WIDTH), nn.ReLU()) for width in (n_in, WIDTH, WIDTH)
    )
    return [*itertools.chain(*layers), nn.Dropout(dropout)]
