"""The routes of tokens to experts, for the kernels of mixtures of experts."""

import numpy as np


def draw_ranking(make, tokens, experts):
    """[tokens, experts]: each token's experts, the best first. Under a skewed load some get no token."""
    load = make.choice(["even", "an idle expert", "all alike"], "load", minor=True)
    lots = make.rng.random((1 if load == "all alike" else tokens, experts))
    lots[:, experts // 2] += load == "an idle expert"
    return np.broadcast_to(np.argsort(lots), (tokens, experts)).astype("int32")


def draw_experts(make):
    """How many there are, and how many a token chooses."""
    return make.choice([(6, 2), (4, 1), (2, 2), (12, 3), (64, 8)], "experts and choices")


def draw_capacity(make, tokens, experts, k):
    even_share = -(-tokens * k // experts)
    options = {"overflowing": max(even_share - 1, 1), "ample": min(tokens, 3 * even_share), "one": 1}
    return make.choice(options, "capacity")


def draw_tokens_and_width(make):
    make.allow(1 / 8)  # each token is copied to several experts
    return make.length("tokens", 7, least=1), make.length("width", 5, least=1)


def places_in_queues(ids):
    """For each of the flat ids, how many equal ones come before it."""
    order = np.argsort(ids, kind="stable")
    places = np.empty(len(ids), int)
    places[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return places


def places_by_choice(ids):
    """Of [tokens, k]: in an expert's queue, all first choices come before any second one."""
    return places_in_queues(ids.T.ravel()).reshape(ids.T.shape).T


def scattered(x, rows, is_kept, count):
    """`count` rows, of which [tokens, k] name those that hold a token of x. The others are zero."""
    y = np.zeros((count, *x.shape[1:]), x.dtype)
    y[rows[is_kept]] = x[np.nonzero(is_kept)[0]]
    return y


def gathered(y, rows, factors):
    """For each token, the sum of its rows times their factors. A row with the factor 0 is not read."""
    return np.where(factors[..., None] != 0, y[rows] * factors[..., None], 0).sum(1)
