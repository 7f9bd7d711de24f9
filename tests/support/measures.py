"""Ways to compare logits."""

import numpy as np


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_divergence(reference, logits):
    """Kullback-Leibler, in nats a position."""
    expected, actual = log_softmax(reference), log_softmax(logits)
    return float((np.exp(expected) * (expected - actual)).sum(-1).mean())


def relative_error(reference, logits):
    """The largest difference, as a share of the largest logit."""
    return float(np.abs(logits - reference).max() / np.abs(reference).max())


def same_bits(first, second):
    return first.shape == second.shape and first.tobytes() == second.tobytes()
