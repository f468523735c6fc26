"""Boxes as rows of (x1, y1, x2, y2), and non-maximum suppression."""

import numpy as np


def boxes_within(make, count, reach, smallest=1, largest=None):
    """They start between 0 and `reach`."""
    corners = make.rng.uniform(0, reach, (count, 2))
    return make.array(
        np.hstack([corners, corners + make.rng.uniform(smallest, largest or reach, (count, 2))])
    )


def centres_and_sizes(boxes, normalized):
    """A box that is not normalized counts in pixels, and includes its last one."""
    sizes = boxes[..., 2:] - boxes[..., :2] + (not normalized)
    return boxes[..., :2] + sizes / 2, sizes


def overlaps(boxes, normalized=True):
    """Intersection over union, of every pair."""
    starts, ends = boxes[:, :2], boxes[:, 2:] + (not normalized)
    shared = np.maximum(np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts), 0).prod(-1)
    areas = (ends - starts).prod(-1)
    return shared / (areas[:, None] + areas - shared)


def survivors(rivals, order):
    """In this order, each box that is no rival of one kept before it."""
    kept = []
    for index in order:
        if not rivals[index, kept].any():
            kept.append(index)
    return kept
