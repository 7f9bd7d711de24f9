"""Ways to compare logits."""

import numpy as np

# For `relative_error`, when both sides work in float32 and differ in the order of their sums.
FLOAT_TOLERANCE = 1e-4
# For `typical_error`, with integer formats. They round activations to int8, which costs a product
# about 0.6%, and a token passes up to six in a row. That also tips the odd near tie of a router or
# an indexer, so the largest error would say nothing.
QUANTIZED_TOLERANCE = 0.03


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def mean_divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    """Kullback-Leibler, in nats a position."""
    expected, actual = log_softmax(reference), log_softmax(logits)
    return float((np.exp(expected) * (expected - actual)).sum(-1).mean())


def relative_error(reference, logits):
    """The largest difference, as a share of the largest logit."""
    return float(np.abs(logits - reference).max() / np.abs(reference).max())


def same_bits(first, second):
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def typical_error(reference, logits):
    """The mean over positions of the difference's length, as a share of the logits' own."""
    lengths = np.linalg.norm(logits - reference, axis=-1) / np.linalg.norm(reference, axis=-1)
    return float(lengths.mean())
