"""The collectives of a program. They are kernels, where those of dygraph are callbacks of the runtime.

All ranks draw the same arrays, and rank r gives the r-th of them.
"""

import functools
import time

import numpy as np

from npu_tests.families import sharding
from npu_tests.families.gradient import gradients
from npu_tests.families.kinds import INDEX_TYPES
from npu_tests.families.legacy import append, dtype_code
from op_test_base import RankTest, Sample, device_test, legacy_op
from op_test_base.dtypes import widen

import paddle
from paddle import _C_ops

SHAPES = [(3, 17), (3, 17), (1,), (2, 3, 2, 5, 33), (16, 16), (1, 2**16 + 1, 1), (2**18 + 3,)]
MANY = 2**16  # from so many elements on, only sums are tried
REDUCTIONS = {0: np.sum, 1: np.max, 2: np.min, 3: np.prod}  # by their numbers in Paddle's ReduceType


def kernel_test(*kernels, dtypes=(...,), needs=()):
    return device_test(kernels, dtypes, quick=False, needs=needs)


def legacy(op_type, slot, **attributes):
    """An `api` of one input and one output, whose slots are `x` and `out`, or `X` and `Out`."""
    return functools.partial(legacy_op(op_type, [slot], ["out" if slot == "x" else "Out"]), **attributes)


def microseconds():
    return time.monotonic_ns() // 1000 % 2**31


class OnRing(RankTest):
    def batches(self, make, parts=1):
        """Arrays with a leading axis over the ranks, and a second one that divides into so many parts."""
        for first, *rest in SHAPES if make.dtype == "float32" else SHAPES[:1]:
            values = make(self.ranks, parts * first, *rest)
            if make.dtype in INDEX_TYPES:  # too wide for a float32 or, in int64, an int32 on the way
                values[0] += 2**25 if make.dtype == "int32" else 2**54
            yield values

    def summed(self, make, parts=1):
        """As `batches`, and an overflow, which every rank has to learn of."""
        yield from self.batches(make, parts)
        if make.is_float:
            values = make(self.ranks, 2 * parts, 11)
            values[0, :, 0], values[-1, :, 1] = np.nan, np.inf
            yield values

    def moved(self, make, parts=1):
        """As `batches`, and the values that arithmetic on the way would alter."""
        yield from self.batches(make, parts)
        yield make.rng.permuted(make.extremes(self.ranks, 2 * parts, 11), axis=2)

    def launch(self, api, sample, mode):
        """On a stream of its own, as auto parallel does. On the usual one, Paddle's executor crashes."""

        def on_a_stream(*args):
            results = api(*args)
            results = results if isinstance(results, list | tuple) else [results]
            for operator in paddle.static.default_main_program().global_block().ops:
                if operator.has_attr("ring_id") and mode == "legacy":
                    operator.dist_attr.execution_stream = "collectives"
                elif operator.has_attr("ring_id"):
                    operator.set_execution_stream("collectives")
            return [paddle.assign(each) for each in results]  # which waits for that stream

        on_a_stream.__name__ = self._testMethodName.removeprefix("test_").rpartition("_")[0]
        return self.observe(on_a_stream, sample, mode)

    def check(self, api, args, expected, mode="static", exact=True):
        """A rank that expects None gets no result."""
        seen = self.launch(api, Sample(*args), mode)
        if expected is not None:
            self.assert_close(seen.outputs[0], expected, exact=exact)


class TestCollectiveKernels(OnRing):
    def reductions(self, make, parts=1, codes=REDUCTIONS):
        for values in self.summed(make, parts):
            # Libraries keep a bool in a byte, where a sum of two is neither value.
            for code in codes if make.dtype != "bool" else (1, 2):
                if code == 0 or (values.size < MANY and np.isfinite(widen(values)).all()):
                    total = REDUCTIONS[code](widen(values), axis=0)
                    yield code, values[self.rank], total if make.is_float else total.astype(make.dtype)

    @kernel_test("all_reduce")
    def test_all_reduce(self, make):
        ring = self.ring_id
        for code, own, total in self.reductions(make):
            self.check(_C_ops.all_reduce, [own, ring, code], total, exact=code in (1, 2))
        scalars = make(self.ranks)
        self.check(_C_ops.all_reduce, [scalars[self.rank, ...], ring, 1], scalars.max())

    @kernel_test("mp_allreduce_sum")
    def test_mp_allreduce_sum(self, make):
        for _, own, total in self.reductions(make, codes=[0]):
            self.check(_C_ops.mp_allreduce_sum, [own, self.ring_id], total, exact=False)

    @kernel_test("reduce")
    def test_reduce(self, make):
        for number, (code, own, total) in enumerate(self.reductions(make)):
            root = (number + number // len(REDUCTIONS)) % self.ranks
            expected = total if self.rank == root else None
            self.check(_C_ops.reduce, [own, self.ring_id, root, code], expected, exact=code in (1, 2))

    @kernel_test("reduce_scatter")
    def test_reduce_scatter(self, make):
        for values in self.summed(make, self.ranks):
            if make.dtype == "bool":
                values[1:] &= ~values[:-1].any(0)
            total = np.split(widen(values).sum(0), self.ranks)[self.rank]
            expected = total if make.is_float else total.astype(make.dtype)
            self.check(
                _C_ops.reduce_scatter, [values[self.rank], self.ring_id, self.ranks], expected, exact=False
            )

    @kernel_test("all_gather")
    def test_all_gather(self, make):
        for values in self.moved(make):
            self.check(
                _C_ops.all_gather, [values[self.rank], self.ring_id, self.ranks], np.concatenate(values)
            )

    @kernel_test("partial_allgather")
    def test_partial_allgather(self, make):
        """Each rank brings its own part of the tensor."""
        api = legacy("partial_allgather", "X", ring_id=self.ring_id, nranks=self.ranks, rank=self.rank)
        for values in self.moved(make, self.ranks):
            parts = [np.split(own, self.ranks)[rank] for rank, own in enumerate(values)]
            self.check(api, [values[self.rank]], np.concatenate(parts), "legacy")

    @kernel_test("all_to_all")
    def test_all_to_all(self, make):
        for values in self.moved(make, self.ranks):
            expected = np.concatenate(np.split(values, self.ranks, 1)[self.rank])
            self.check(_C_ops.all_to_all, [values[self.rank], self.ring_id], expected)

    @kernel_test("broadcast")
    def test_broadcast(self, make):
        for number, values in enumerate(self.moved(make)):
            root = number % self.ranks
            self.check(_C_ops.broadcast, [values[self.rank], self.ring_id, root], values[root])

    @kernel_test("c_scatter")
    def test_c_scatter(self, make):
        for number, values in enumerate(self.moved(make, self.ranks)):
            root = number % self.ranks
            api = legacy(
                "c_scatter", "X", ring_id=self.ring_id, root=root, nranks=self.ranks, use_calc_stream=True
            )
            self.check(api, [values[self.rank]], np.split(values[root], self.ranks)[self.rank], "legacy")

    @kernel_test("c_concat")
    def test_c_concat(self, make):
        attributes = self.rank, self.ranks, self.ring_id, True, True
        for values in self.moved(make):
            values = values if values.ndim > 2 else values[:, None]
            self.check(_C_ops.c_concat, [values[self.rank], *attributes], np.concatenate(values, -1))

    @kernel_test("barrier", dtypes=["int32"])
    def test_barrier(self, make):
        """No rank leaves before the last has come. They are on one host, and so share a clock."""
        api = legacy("barrier", "X", ring_id=self.ring_id)
        for late in range(self.ranks):
            time.sleep(0.25 * (self.rank == late))
            came = self.tensor(np.array([microseconds()], "int32"))
            self.launch(api, Sample(make(1)), "legacy")
            left = microseconds()
            paddle.distributed.broadcast(came, late)
            has_waited = (left - int(came.numpy()[0])) % 2**31 < 2**30
            self.assert_close(np.array(has_waited), True, f"whether it waited for rank {late}")

    def routes(self, make):
        """The counts by source, rank and expert; and each source's tokens. Some experts get none."""
        for experts, most, width in [
            (2, 5, 17),
            (1, 2, 1),
            (5, 3, 16),
            (3, 300, 257),
            (2, 2**16, 1),
            (1, 1, 2**16 + 1),
        ][: None if make.dtype == "float32" else 1]:
            counts = make.rng.integers(1, most + 1, (self.ranks, self.ranks, experts))
            if experts > 1:
                counts[:, 0, 0] = counts[0, -1, -1] = 0
            own, received = counts[self.rank].ravel(), counts[:, self.rank].ravel()
            tokens = [make(int(each.sum()), width) for each in counts]
            yield tokens[self.rank], sharding.at_experts(tokens, counts)[self.rank], own, received

    def routing(self, op_type):
        operator = legacy_op(op_type, ["X", "local_count", "global_count"], ["Out"])
        return functools.partial(operator, ring_id=self.ring_id)

    @kernel_test("global_scatter")
    def test_global_scatter(self, make):
        for tokens, routed, *counts in self.routes(make):
            self.check(self.routing("global_scatter"), [tokens, *counts], routed, "legacy")

    @kernel_test("global_gather")
    def test_global_gather(self, make):
        for tokens, routed, *counts in self.routes(make):
            self.check(self.routing("global_gather"), [routed, *counts], tokens, "legacy")

    def pass_on(self, sender, values, op_types, **attributes):
        """To the next rank. Returns what that has received, and None on the others."""
        attributes["ring_id"], receiver = self.ring_id, (sender + 1) % self.ranks
        is_whole = op_types[0] == "p_send"

        def send(x):
            append(op_types[0], {"x" if is_whole else "X": x}, {}, peer=receiver, **attributes)
            return []

        def receive():
            shape = [1] if attributes.get("dynamic_shape") else list(values.shape)
            described = {"peer": sender, "dtype": dtype_code(values.dtype), "out_shape": shape}
            return legacy_op(op_types[1], [], ["out" if is_whole else "Out"])(**described, **attributes)

        if self.rank == sender:
            self.launch(send, Sample(values), "legacy")
        return self.launch(receive, Sample(), "legacy").outputs[0] if self.rank == receiver else None

    def send_and_receive(self, make):
        for number, values in enumerate(self.moved(make)):
            for sender, sent in enumerate(values):
                got = self.pass_on(sender, sent, ["p_send", "p_recv"], dynamic_shape=bool(number % 2))
                if got is not None:
                    self.assert_close(got, sent, exact=True)

    def send_and_receive_parts(self, make):
        """One of three parts arrives in its place. The others are left unwritten."""
        for number, values in enumerate(self.moved(make, 3)):
            for sender, sent in enumerate(values):
                part = (number + sender) % 3
                got = self.pass_on(sender, sent, ["partial_send", "partial_recv"], num=3, id=part)
                if got is not None:
                    self.assert_close(np.array(got.shape), sent.shape, "the shape")
                    self.assert_close(np.split(got, 3)[part], np.split(sent, 3)[part], exact=True)

    # A test of two operators would credit neither.
    test_p_send = kernel_test("p_send", needs=["p_recv"])(send_and_receive)
    test_p_recv = kernel_test("p_recv", needs=["p_send"])(send_and_receive)
    test_partial_send = kernel_test("partial_send", needs=["partial_recv"])(send_and_receive_parts)
    test_partial_recv = kernel_test("partial_recv", needs=["partial_send"])(send_and_receive_parts)

    def labelled(self, make):
        """The leading axes, the classes of a rank, and labels that include each rank's first and last."""
        cases = [((9,), 17, "int64"), ((2, 4), 1, "int32"), ((16,), 16, "int32"), ((5,), 4099, "int64")]
        for rows, width, dtype in cases[: 4 if make.dtype == "float32" else 2]:
            label = make.indices(self.ranks * width, *rows, 1, dtype=dtype)
            label.flat[:4] = 0, width - 1, width, self.ranks * width - 1
            yield rows, width, label

    @kernel_test("c_softmax_with_cross_entropy")
    def test_c_softmax_with_cross_entropy(self, make):
        for number, (rows, width, label) in enumerate(self.labelled(make)):
            ignored = label.flat[-1] = (-100, 0)[number % 2]
            logits = make(*rows, self.ranks * width)
            # All ranks have to subtract one maximum, which in this row would overflow an exponential.
            logits.reshape(-1, self.ranks * width)[1] += make.array(96)
            own = np.split(logits, self.ranks, -1)[self.rank]
            sample = Sample(own, label, ignored, self.ring_id, self.rank, self.ranks)
            softmax, loss = self.launch(_C_ops.c_softmax_with_cross_entropy, sample, "static").outputs
            shares, losses = sharding.cross_entropy(widen(logits), label, ignored)
            self.assert_close(softmax, np.split(shares, self.ranks, -1)[self.rank], "the softmax")
            self.assert_close(loss, losses, "the loss")

    @kernel_test("margin_cross_entropy", "margin_cross_entropy_grad")
    def test_margin_cross_entropy(self, make):
        """The ranks' shares of the classes differ in size."""
        margins, ring = (1.0, 0.5, 0.125, 2.0), self.ring_id

        def api(cosines, label, upstream):
            cosines.stop_gradient = False
            softmax, loss = _C_ops.margin_cross_entropy(
                cosines, label, True, ring, self.rank, self.ranks, *margins
            )
            return softmax, loss, *gradients([loss], [cosines], [upstream])

        for _, width, label in self.labelled(make):
            label = label.reshape(-1, 1)
            cosines, upstream = (
                make(len(label), self.ranks * width + 3, low=-0.9, high=0.9),
                make(*label.shape),
            )
            cuts = width * np.arange(1, self.ranks)
            sample = Sample(np.split(cosines, cuts, 1)[self.rank], label, upstream)
            softmax, loss, gradient = self.launch(api, sample, "static").outputs
            shares, losses = sharding.cross_entropy(
                sharding.with_margins(widen(cosines), label, *margins)[0], label
            )
            slopes = sharding.margin_gradient(widen(upstream), widen(cosines), label, *margins)
            self.assert_close(softmax, np.split(shares, cuts, 1)[self.rank], "the softmax")
            self.assert_close(loss, losses, "the loss")
            self.assert_close(gradient, np.split(slopes, cuts, 1)[self.rank], "the gradient")
