"""References for operators whose classes or tokens are dealt out among ranks, on the whole of them."""

import numpy as np
from scipy.special import log_softmax


def is_target(label, classes, first=0):
    """[..., classes] from labels of the shape [..., 1]."""
    return label == first + np.arange(classes)


def cross_entropy(logits, label, ignored=None):
    """The probabilities and the losses."""
    logs = log_softmax(logits, -1)
    targets = is_target(label, logits.shape[-1]) & (label != ignored)
    return np.exp(logs), -np.where(targets, logs, 0).sum(-1, keepdims=True)


def with_margins(cosines, label, factor, angle, offset, scale):
    """The logits of ArcFace and its kin, and their slopes by the cosines."""
    targets, turned = is_target(label, cosines.shape[-1]), factor * np.arccos(cosines) + angle
    logits = np.where(targets, np.cos(turned) - offset, cosines)
    return scale * logits, scale * np.where(targets, factor * np.sin(turned) / np.sqrt(1 - cosines**2), 1)


def margin_gradient(upstream, cosines, label, *margins):
    logits, slopes = with_margins(cosines, label, *margins)
    return upstream * slopes * (cross_entropy(logits, label)[0] - is_target(label, logits.shape[-1]))


def at_experts(tokens, counts):
    """What each rank's experts get. `counts[source, rank, expert]` rows of `tokens[source]` go to each."""
    sources, ranks, experts = counts.shape
    runs = [np.split(rows, np.cumsum(own)[:-1]) for rows, own in zip(tokens, counts)]
    return [
        np.concatenate(
            [runs[source][rank * experts + expert] for expert, source in np.ndindex(experts, sources)]
        )
        for rank in range(ranks)
    ]
