"""What training minimises."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lvqtrain.batches import Batch
from lvqtrain.outliers import Outliers

SPREAD_PENALTY = 1e-4
"""The paper's weight on the largest dissimilarity."""


def kullback_leibler(
    dissimilarity: Tensor, batch: Batch, outliers: Outliers, handicap: Tensor
) -> Tensor:
    """The divergence of the negative softmax from the one-hot label, which is the cross entropy.

    On its own that sees only differences between classes, and unknown images often land nearer a
    prototype than known ones. So outliers get a class too, which has no prototype and stands at
    the same dissimilarity from every image.

    `handicap` [class] is added to the known images' dissimilarities.
    """
    known = len(batch.labels)
    loss = SPREAD_PENALTY * dissimilarity[:known].amax(1).mean()
    dissimilarity = torch.cat([dissimilarity[:known] + handicap, dissimilarity[known:]])
    if known == len(dissimilarity):
        return loss + F.cross_entropy(-dissimilarity, batch.labels)
    log_p = F.pad(-dissimilarity, (0, 1), value=-outliers.radius).log_softmax(1)
    total = F.nll_loss(log_p[:known], batch.labels, reduction="sum")
    return loss + (total + outlier_total(-log_p[known:, -1], batch, outliers)) / known


def outlier_total(losses: Tensor, batch: Batch, outliers: Outliers) -> Tensor:
    """The sum of the outliers' losses, less the largest among the made-up ones."""
    real, made_up = torch.split(losses, [len(losses) - batch.made_up, batch.made_up])
    kept = round(batch.made_up * (1 - outliers.forgiven))
    return real.sum() + made_up.sort().values[:kept].sum()
