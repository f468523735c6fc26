"""Mixtures of experts: counting, renaming and dropping routes, and the loss that balances them."""

import numpy as np

from npu_tests.families.experts import draw_experts, draw_ranking
from op_test_base import OpTest, Sample, Unspecified
from op_test_base.dtypes import FLOATS, HALVES

import paddle.incubate.nn.functional as fused
from paddle import _C_ops


def draw_ids(make, with_dropped=False):
    """[tokens, k] in the dtype under test, where -1 is a dropped route, and the number of experts."""
    make.allow(1 / 8)
    tokens, (experts, k) = make.length("tokens", 7, least=1), draw_experts(make)
    ids = make.array(draw_ranking(make, tokens, experts)[:, :k])
    if with_dropped and make.flag("dropped routes", True):
        ids.reshape(-1)[1::3] = -1
    return ids, experts


def counts_of(ids, experts):
    return np.bincount(ids[ids >= 0], minlength=experts)


class TestCalAuxLoss(OpTest):
    kernels = ["cal_aux_loss", "cal_aux_loss_grad"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = [*HALVES, "float32"]
    differentiable, differentiable_outputs = [0], [0]

    def api(self, *arguments):
        return _C_ops.cal_aux_loss(*arguments)

    def reference(self, gates, counts, is_token, is_dispatched, experts, use_group, k, least):
        masks = [mask.sum() for mask in (is_dispatched, is_token) if mask is not None]
        length = np.float64(max([*masks, gates.size / experts][0], least))
        loads = counts.reshape(-1, gates.shape[1]).sum(0) / length
        loss = experts * (gates.sum(0) / length) @ loads / (k if use_group else 1)
        if len(masks) == 2 and len(is_dispatched) != len(gates):
            loss *= masks[0] / max(masks[1], least)
        return loss, length, loads

    def reference_grad(self, upstream, gates, *others):
        _, length, loads = self.reference(gates, *others)
        experts, use_group, k, _ = others[3:]
        of_row = upstream[0] * experts * loads / length / (k if use_group else 1)
        return [np.broadcast_to(of_row, gates.shape), None, None, None]

    def random_sample(self, make):
        make.allow(1 / 8)
        experts, k = draw_experts(make)
        tokens = experts + make.length("further tokens", most=4099)  # Paddle's has a thread for each
        chosen = (np.argsort(draw_ranking(make, tokens, experts)) < k).astype("int64")
        masks = make.choice(["none", "tokens", "dispatched", "both", "both, of all ranks"], "masks")
        is_token = make.array(np.arange(tokens) % 3 != 1) if masks not in ("none", "dispatched") else None
        is_dispatched = np.arange(tokens * (1 + ("ranks" in masks))) % 4 != 1
        sample = Sample(
            make.values("gates", (tokens, experts), ["nan", "infinite"], low=0, high=2 / experts),
            chosen if make.flag("a row for each token") else chosen.sum(0),
            is_token,
            None if masks in ("none", "tokens") else is_dispatched,
            experts * make.choice([1, 2], "ranks"),
            make.choice([False, True], "in groups"),
            k,
            make.choice([2.0**-20, 16.0], "least length"),
        )
        # Paddle's gradient kernel is not given the ratio of the two masks.
        return sample.wrt() if "ranks" in masks else sample


class TestBuildSrcRankAndLocalExpertId(OpTest):
    kernels = ["build_src_rank_and_local_expert_id"]
    dtypes = ["int64"]

    def api(self, *arguments):
        return _C_ops.build_src_rank_and_local_expert_id(*arguments)

    def reference(self, counts, listed, local_experts):
        return np.divmod(np.repeat(np.arange(len(counts), dtype="int32"), counts), local_experts)

    def random_sample(self, make):
        make.allow(1 / 4)
        ranks = make.length("ranks", least=1, most=1025, minor=True)
        local_experts = make.length("local experts", 2, least=1, most=259, minor=True)
        counts = make.array((np.arange(ranks * local_experts) + 3) ** 2 % make.choice([7, 131], "load"))
        return Sample(counts, counts.tolist(), local_experts)


class TestExpandModalityExpertId(OpTest):
    """Each rank holds its experts of the first modality, and then as many of the second."""

    kernels = ["expand_modality_expert_id"]
    dtypes = ["int32", "int64"]

    def api(self, *arguments):
        return _C_ops.expand_modality_expert_id(*arguments)

    def reference(self, ids, per_modality, group_size, modality, is_grouped):
        ids = ids + is_grouped * group_size * np.arange(ids.shape[1], dtype=ids.dtype)
        return ids + (ids // per_modality + modality) * per_modality if per_modality else ids

    def random_sample(self, make):
        ids, experts = draw_ids(make)
        per_modality = make.choice([2, 3, 0], "experts of a modality")
        return Sample(ids, per_modality, experts, make.choice([1, 0], "modality"), make.flag("grouped", True))


class TestIntBincount(OpTest):
    kernels = ["int_bincount"]
    dtypes = ["int32", "int64"]

    def api(self, x, low, high, dtype):
        return fused.int_bincount(x, low, high, dtype)

    def reference(self, x, low, high, dtype):
        return np.bincount(x[(low <= x) & (x < high)] - low, minlength=high - low).astype(dtype)

    def random_sample(self, make):
        shape, low = make.dims(), make.choice([0, 3, -2, 2 ** (make.limits.bits // 2 + 1)], "low")
        high = low + make.length("bins", 6, least=1, most=4099, minor=True)
        return Sample(
            make(*shape, low=low - 1, high=high), low, high, make.choice(["int64", "int32"], "dtype")
        )


class TestNumberCount(OpTest):
    kernels = ["number_count"]
    dtypes = ["int64"]
    reference = staticmethod(counts_of)

    def api(self, ids, experts):
        return _C_ops.number_count(ids, experts)

    def random_sample(self, make):
        ids, experts = draw_ids(make, with_dropped=True)
        spread = make.choice([1, 67], "spread")  # Paddle's kernel counts 256 experts at a time
        return Sample(np.where(ids < 0, ids, ids * spread), experts * spread)


class TestAssignPos(OpTest):
    """The places of the routes, expert by expert. Within an expert, any order is right."""

    kernels = ["assign_pos"]
    dtypes = ["int64"]
    updates = [1]  # Paddle's kernel counts down in it

    def api(self, *arguments):
        return _C_ops.assign_pos(*arguments)

    def reference(self, ids, ends, length):
        return Unspecified(tuple(length), "int64")

    def verify(self, outputs, ids, ends, length):
        places, flat = outputs[0], ids.ravel()
        assert np.array_equal(np.sort(places), np.flatnonzero(flat >= 0)), "it does not name each route once"
        assert (np.diff(flat[places]) >= 0).all(), "the routes are not in the order of their experts"

    def random_sample(self, make):
        ids, experts = draw_ids(make, with_dropped=True)
        ends = counts_of(ids, experts).cumsum()
        return Sample(ids.ravel() if make.flag("flat") else ids, ends, ends[-1:].copy())


class TestPruneGateByCapacity(OpTest):
    """Routes beyond an expert's capacity become -1. Any of them may be the ones that stay."""

    kernels = ["prune_gate_by_capacity"]
    dtypes = ["int64"]

    def api(self, *arguments):
        return _C_ops.prune_gate_by_capacity(*arguments)

    def reference(self, ids, capacities, experts, workers):
        return Unspecified(ids.shape, "int64")

    def verify(self, outputs, ids, capacities, experts, workers):
        assert ((outputs[0] == ids) | (outputs[0] == -1)).all(), "a route leads to another expert"
        kept, asked = (counts_of(each, len(capacities)) for each in (outputs[0], ids))
        assert np.array_equal(kept, np.minimum(asked, capacities)), (
            "an expert keeps too many routes, or too few"
        )

    def random_sample(self, make):
        (ids, experts), workers = draw_ids(make), make.choice([2, 1], "workers")
        capacities = make(experts, low=0, high=2 * ids.size // experts + 1)
        return Sample(ids.ravel(), capacities, experts // workers, workers)


class TestRandomRouting(OpTest):
    """The random numbers are an input. A second choice stays if twice its weight reaches the token's."""

    kernels = ["random_routing"]
    modes = ["dygraph", "static"]  # Paddle cannot build it with a -1 in one shape alone
    dtypes = FLOATS
    updates = [2]

    def api(self, *arguments):
        return _C_ops.random_routing_(*arguments)

    def reference(self, draws, weights, ids):
        return np.stack([ids[:, 0], np.where(2 * weights[:, 1] < draws, -1, ids[:, 1])], 1)

    def random_sample(self, make):
        tokens = make.length("tokens", 17, least=1)
        draws = make(tokens, low=0, high=1)
        weights = make.values("weights", (tokens, 2), ["nan", "infinite"], low=0, high=0.5)
        weights[2::5, 1] = draws[2::5] / 2
        return Sample(draws, weights, make.indices(64, tokens, 2))


class TestRestrictNonzero(OpTest):
    """As nonzero, where the caller knows the count, so that the host need not wait for it."""

    kernels = ["restrict_nonzero"]
    dtypes = ["bool"]

    def api(self, condition, count):
        return _C_ops.restrict_nonzero(condition, count)

    def reference(self, condition, count):
        return np.argwhere(condition)

    def random_sample(self, make):
        shape = make.dims(ranks=(2, 1, 3, 4, 5), least=1)
        period = make.choice([3, 1, 37, 0], "one in")
        condition = make.rng.permutation(np.arange(np.prod(shape)) % (period or 1) < bool(period)).reshape(
            shape
        )
        return Sample(condition, int(condition.sum()))
