"""Mixtures of experts: sending tokens to their experts, and back. Paddle has none of this for the CPU.

The tests call the operators themselves: on a device named npu, Paddle's functions compose some of others.
Gradients are asked for together: if one is left out, Paddle crashes before it comes to the kernel.
"""

import numpy as np

from npu_tests.families.experts import (
    draw_capacity,
    draw_experts,
    draw_ranking,
    draw_tokens_and_width,
    gathered,
    places_by_choice,
    places_in_queues,
    scattered,
)
from op_test_base import OpTest, Sample
from op_test_base.dtypes import HALVES

from paddle import _C_ops

UP_TO_FLOAT32 = [*HALVES, "float32"]


def int32(array):
    return array.astype("int32")


def draw_rows(make, count, width):
    return make.values("x", (count, width), ["nan", "infinite", "tiny"])


class TestMoeGateDispatch(OpTest):
    """A route beyond its expert's capacity gets the weight 0 and the row 0."""

    kernels = ["moe_gate_dispatch", "moe_gate_dispatch_grad"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = UP_TO_FLOAT32
    exact = True
    differentiable = [0, 1]

    def api(self, *arguments):
        return _C_ops.moe_gate_dispatch(*arguments)

    def routes(self, gates, bias, k, capacity, use_pad):
        """The experts, the rows and whether they are kept, as [tokens, k], and where each queue ends."""
        ids = np.argsort(-(gates if bias is None else gates + bias))[:, :k]
        counts = np.bincount(ids.ravel(), minlength=gates.shape[1])
        places = places_by_choice(ids) if use_pad else places_in_queues(ids.ravel()).reshape(ids.shape)
        rows = places + (ids * capacity if use_pad else (counts.cumsum() - counts)[ids])
        return ids, np.where(places < capacity, rows, 0), places < capacity, counts.cumsum()

    def reference(self, x, gates, bias, k, capacity, use_pad):
        ids, rows, is_kept, ends = self.routes(gates, bias, k, capacity, use_pad)
        y = scattered(x, rows, is_kept, len(ends) * capacity if use_pad else ids.size)
        return y, np.take_along_axis(gates, ids, 1) * is_kept, int32(rows.T), ends, int32(ids)

    def reference_grad(self, upstream, x, gates, *others):
        ids, rows, is_kept, _ = self.routes(gates, *others)
        of_gates = np.zeros_like(gates)
        np.put_along_axis(of_gates, ids, np.where(is_kept, upstream[1], 0), 1)
        return [gathered(upstream[0], rows, is_kept), of_gates, None]

    def sample(self, make, tokens, width, experts, k, last):
        # The scores lie far apart, and the bias changes their order.
        scores = 1 - np.argsort(draw_ranking(make, tokens, experts)) / (2 * experts)
        bias = make(experts, low=0, high=0.4, dtype="float32") if make.flag("bias") else None
        gates = make.array(scores if bias is None else scores - bias, "float32")
        capacity = draw_capacity(make, tokens, experts, k)
        return (
            Sample(draw_rows(make, tokens, width), gates, bias, k, capacity, last)
            .returns(make.dtype, "float32")
            .together()
        )

    def random_sample(self, make):
        # Paddle takes the number of experts in a gradient from the rows, which is right only with padding.
        use_pad = make.gradient or make.flag("padded", True)
        return self.sample(make, *draw_tokens_and_width(make), *draw_experts(make), use_pad)


class TestMoeGateDispatchPermute(TestMoeGateDispatch):
    """The rows are stored as [local experts, ranks, capacity], and still numbered expert by expert."""

    kernels = ["moe_gate_dispatch_permute", "moe_gate_dispatch_permute_grad"]

    def api(self, *arguments):
        return _C_ops.moe_gate_dispatch_permute(*arguments)

    def reference(self, x, gates, bias, k, capacity, ranks):
        y, *others = super().reference(x, gates, bias, k, capacity, True)
        return y.reshape(ranks, -1, capacity, x.shape[1]).swapaxes(0, 1), *others

    def reference_grad(self, upstream, x, gates, bias, k, capacity, ranks):
        of_y = upstream[0].swapaxes(0, 1).reshape(-1, x.shape[1])
        return super().reference_grad([of_y, upstream[1]], x, gates, bias, k, capacity, True)

    def random_sample(self, make):
        (tokens, width), (experts, k) = draw_tokens_and_width(make), draw_experts(make)
        ranks = make.choice({"two": 2, "one": 1, "one for each expert": experts}, "ranks")
        return self.sample(make, tokens + tokens * k % 2, width, experts, k, ranks)  # Paddle's takes pairs


class TestMoeGateDispatchPartial(OpTest):
    """The routes are given, and only those to a range of experts are followed, in the order of the tokens."""

    kernels = ["moe_gate_dispatch_partial_nosoftmaxtopk", "moe_gate_dispatch_partial_nosoftmaxtopk_grad"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = UP_TO_FLOAT32
    exact = True

    def api(self, *arguments):
        return _C_ops.moe_gate_dispatch_partial_nosoftmaxtopk(*arguments)

    def routes(self, ids, k, capacity, experts, use_pad, first, end, drops_earliest):
        counts, places = np.bincount(ids.ravel(), minlength=experts), places_by_choice(ids)
        if drops_earliest and not use_pad:
            places = counts[ids] - 1 - places
        is_kept = (first <= ids) & (ids < end) & (places < capacity)
        kept_counts, rows = np.bincount(ids[is_kept], minlength=experts), np.zeros_like(ids)
        starts = (np.arange(experts) - first) * capacity if use_pad else kept_counts.cumsum() - kept_counts
        rows[is_kept] = starts[ids[is_kept]] + places_in_queues(ids[is_kept])
        local_counts = np.where(kept_counts, counts, 0) if use_pad else kept_counts
        return rows, is_kept, (end - first) * capacity if use_pad else is_kept.sum(), counts, local_counts

    def reference(self, x, weights, *routing):
        rows, is_kept, total, *counts = self.routes(*routing)
        sources = np.full(total, len(x), "int32")
        sources[rows[is_kept]] = np.nonzero(is_kept)[0]
        return scattered(x, rows, is_kept, total), weights * is_kept, rows.T, sources, *counts

    def reference_grad(self, upstream, x, weights, *routing):
        rows, is_kept, *_ = self.routes(*routing)
        return [gathered(upstream[0], rows, is_kept), np.where(is_kept, upstream[1], 0), None]

    def random_sample(self, make):
        (tokens, width), (experts, k) = draw_tokens_and_width(make), draw_experts(make)
        ranges = {"the last": (experts // 2, experts), "all": (0, experts), "the first": (0, 1)}
        first, end = make.choice(ranges, "local experts")
        ids = draw_ranking(make, tokens, experts)[:, :k].copy()
        ids[0] = (end - 1 - np.arange(k)) % experts  # where no token stays, the results are undefined
        weights = make(tokens, k, low=0.1, high=1, dtype="float32")
        capacity, use_pad = draw_capacity(make, tokens, experts, k), make.flag("padded")
        attributes = (
            k,
            capacity,
            experts,
            use_pad,
            first,
            end,
            not use_pad and make.flag("drops the earliest"),
        )
        sample = (
            Sample(draw_rows(make, tokens, width), weights, ids, *attributes)
            .returns(make.dtype, "float32")
            .together()
        )
        # In a program the number of rows is -1, which Paddle's gradient operator refuses.
        return sample.only_in("dygraph") if make.gradient else sample


class TestMoeCombine(OpTest):
    """As after a dispatch, a row belongs to one route, and a dropped route has the weight 0 and the row 0."""

    kernels = ["moe_combine", "moe_combine_grad"]
    dtypes = UP_TO_FLOAT32

    def api(self, *arguments):
        return _C_ops.moe_combine(*arguments)

    def reference(self, x, weights, rows):
        return (x[rows] * weights[..., None]).sum(1)

    def reference_grad(self, upstream, x, weights, rows):
        of_x = np.zeros_like(x)
        np.add.at(of_x, rows, weights[..., None] * upstream[:, None])
        return [of_x, (x[rows] * upstream[:, None]).sum(-1), None]

    def arrays(self, make, spare_rows):
        (tokens, width), k = draw_tokens_and_width(make), make.choice([2, 1, 3, 8], "choices")
        count = tokens * k + spare_rows
        is_kept = make.rng.random((tokens, k)) >= make.choice([0.25, 0], "share dropped")
        is_kept[0, 0] = True
        rows = make.rng.permutation(count)[: tokens * k].reshape(tokens, k) * is_kept
        x = draw_rows(make, count, width)
        x[0] = make(width)  # a kernel may read it for a dropped route, or not
        return x, make.array(make(tokens, k, avoid=[0, -0.5, 0.5]) * is_kept), int32(rows)

    def random_sample(self, make):
        return Sample(*self.arrays(make, make.choice([3, 0], "spare rows", minor=True))).together()


class TestMoeCombineNoWeight(TestMoeCombine):
    """The weights only say which routes count."""

    kernels = ["moe_combine_no_weight", "moe_combine_no_weight_grad"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    differentiable = [0]

    def api(self, *arguments):
        return _C_ops.moe_combine_no_weight(*arguments)

    def reference(self, x, weights, rows, epsilon):
        return gathered(x, rows, abs(weights) > epsilon)

    def reference_grad(self, upstream, x, weights, rows, epsilon):
        return [scattered(upstream, rows, abs(weights) > epsilon, len(x)), None, None]

    def random_sample(self, make):
        x, weights, rows = self.arrays(make, 0)
        weights[0, 0] = 1
        return Sample(x, weights, rows, make.choice([2.0**-50, 0.5], "epsilon"))


def permuted_rows(ids, counts, alignment):
    """The row of each route, [tokens, k], and the number of rows. Each expert has whole tiles of them."""
    room = -(-np.array(counts) // alignment) * alignment
    rows = (room.cumsum() - room)[ids] + places_in_queues(ids.ravel()).reshape(ids.shape)
    return np.where(ids >= 0, rows, -1), room.sum()


def row_map(ids, rows, experts):
    found = np.full((len(ids), experts), -1, "int32")
    found[np.nonzero(ids >= 0)[0], ids[ids >= 0]] = rows[ids >= 0]
    return found


def draw_routes(make, tokens):
    """The ids, of which -1 is a route to another rank, each expert's count, and the alignment."""
    experts, k = draw_experts(make)
    is_local = make.rng.random((tokens, k)) >= make.choice([0.25, 0], "share of other ranks")
    is_local[0, 0] = True
    ids = int32(np.where(is_local, draw_ranking(make, tokens, experts)[:, :k], -1))
    counts = np.bincount(ids[is_local], minlength=experts).tolist()
    return ids, counts, make.choice([4, 1, 128], "alignment")


class TestMoePermute(OpTest):
    kernels = ["moe_permute"]
    dtypes = ["bfloat16"]
    exact = True

    def api(self, x, ids, shares, counts, alignment, gathers, returns_experts):
        y, rows, shares, _, owners = _C_ops.moe_permute(
            x, None, ids, shares, len(counts), counts, alignment, gathers, False, returns_experts, -1
        )
        return [shares, rows] + [y] * gathers + [owners] * returns_experts

    def reference(self, x, ids, shares, counts, alignment, gathers, returns_experts):
        (rows, total), is_local = permuted_rows(ids, counts, alignment), ids >= 0
        of_rows, owners = np.zeros(total), np.full(total, -1, "int32")
        of_rows[rows[is_local]], owners[rows[is_local]] = shares[is_local], ids[is_local]
        y = scattered(x, rows, is_local, total)
        return [of_rows, row_map(ids, rows, len(counts))] + [y] * gathers + [owners] * returns_experts

    def random_sample(self, make):
        tokens, width = draw_tokens_and_width(make)
        ids, counts, alignment = draw_routes(make, tokens)
        shares = make(*ids.shape, low=0.1, high=1, dtype="float32")
        flags = make.flag("gathers", True), make.flag("returns the experts")
        return Sample(
            draw_rows(make, tokens, width), ids, shares, counts, alignment if width < 256 else 2, *flags
        ).returns("float32")


class TestMoeUnpermute(OpTest):
    kernels = ["moe_unpermute"]
    dtypes = ["bfloat16"]

    def api(self, y, rows, ids, shares, in_float32, is_weighted):
        return _C_ops.moe_unpermute(y, rows, ids, shares, *rows.shape, in_float32, is_weighted)

    def reference(self, y, rows, ids, shares, in_float32, is_weighted):
        own_rows = np.take_along_axis(rows, ids, 1)
        own_shares = np.where(ids >= 0, shares[own_rows], 0)
        return gathered(y, own_rows, own_shares if is_weighted else ids >= 0), own_shares

    def random_sample(self, make):
        tokens, width = draw_tokens_and_width(make)
        ids, counts, alignment = draw_routes(make, tokens)
        rows, total = permuted_rows(ids, counts, alignment if width < 256 else 2)
        shares = make(total, low=0.1, high=1, dtype="float32")
        flags = make.flag("adds in float32", True), make.flag("weighted")
        sample = Sample(draw_rows(make, total, width), row_map(ids, rows, len(counts)), ids, shares, *flags)
        return sample.returns(make.dtype, "float32")
