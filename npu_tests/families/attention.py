"""Scaled dot-product attention over [..., tokens, heads, head size], and the choices that its forms share."""

import numpy as np
from scipy.special import softmax


def window(queries, keys, left=-1, right=-1, from_the_first=False):
    """The keys that each query sees; -1 is no limit. As a rule, the last query stands at the last key."""
    ahead = np.arange(keys) - np.arange(queries)[:, None] - (0 if from_the_first else keys - queries)
    return ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))


def for_every_head(query, *arrays):
    """As [..., heads, tokens, head size]. Neighbouring heads may share their keys and values."""
    return [np.repeat(array, query.shape[-2] // array.shape[-2], -2).swapaxes(-2, -3) for array in arrays]


def weights_and_slopes(query, key, mask=None, causal=False, scale=None, softcap=0, right=-1, **others):
    """Both [..., heads, queries, keys]. A slope is that of a score, by the product of its query and key."""
    query, key = for_every_head(query, query, key)
    slopes = scale or query.shape[-1] ** -0.5
    scores = query @ key.swapaxes(-1, -2) * slopes
    if softcap:
        scores, slopes = softcap * np.tanh(scores / softcap), slopes / np.cosh(scores / softcap) ** 2
    scores = scores if mask is None else scores + mask
    seen = window(*scores.shape[-2:], right=0 if causal else right, **others)
    return softmax(np.where(seen, scores, -np.inf), -1), slopes


def attention(query, key, value, **attributes):
    shares, _ = weights_and_slopes(query, key, **attributes)
    return (shares @ for_every_head(query, value)[0]).swapaxes(-2, -3)


def attention_grad(upstream, query, key, value, **attributes):
    grouped = (*key.shape[:-1], query.shape[-2] // key.shape[-2], key.shape[-1])
    shares, slopes = weights_and_slopes(query, key, **attributes)
    upstream, query, key, value = for_every_head(query, upstream, query, key, value)
    of_shares = upstream @ value.swapaxes(-1, -2)
    of_products = shares * (of_shares - (shares * of_shares).sum(-1, keepdims=True)) * slopes
    of_shared = of_products.swapaxes(-1, -2) @ query, shares.swapaxes(-1, -2) @ upstream
    return [
        (of_products @ key).swapaxes(-2, -3),
        *(each.swapaxes(-2, -3).reshape(grouped).sum(-2) for each in of_shared),
    ]


def by_sequence(of_queries, of_keys, query_starts, key_starts):
    """For each of the sequences that lie end to end, its part of every array."""
    sides = [(of_queries, query_starts), (of_keys, key_starts)]
    return zip(*(np.split(array, starts[1:-1]) for arrays, starts in sides for array in arrays))


def starts_of(lengths):
    return np.cumsum([0, *lengths], dtype="int32")


def draw_sizes(make, head_sizes=(8, 16, 40, 64, 128, 256), most=None):
    """Batch, tokens, heads, key heads and head size. One of them is large, and `most` bounds the counts."""
    make.allow(1 / 16)
    group, key_heads = make.choice({"grouped": (2, 2), "one each": (1, 3), "one for all": (3, 1)}, "heads")
    extent = make.choice(["small", "many tokens", "many sequences", "many heads", "wide heads"], "extent")
    batch, tokens, size = 3, 5, head_sizes[0]
    if extent == "many tokens":  # the work grows with their square
        batch, tokens = 1, make.choice([33, 1, 64, 131, 259], "tokens", minor=True)
    elif extent == "many sequences":
        batch, tokens = make.length("batch", 9, least=1, most=most, minor=True), 2
    elif extent == "many heads":
        batch, tokens, key_heads = 1, 2, make.length("key heads", 9, least=1, most=most, minor=True)
    elif extent == "wide heads":
        size = make.choice(head_sizes[1:], "head size", minor=True)
    return batch, tokens, group * key_heads, key_heads, size


def draw_queries(make, *shape):
    """NaN must reach its results, where loss scaling looks for it."""
    return make.values("queries", shape, ["nan", "sparse"])


def uneven_lengths(batch, longest):
    """The first sequence is the longest."""
    return longest - np.arange(batch) * 2 % longest
