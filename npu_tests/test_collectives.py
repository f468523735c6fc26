"""Collective communication. All ranks draw the same arrays, and rank r gives the r-th of them."""

import functools

import numpy as np

from npu_tests.families.runtime import callbacks, computed, runtime_test
from op_test_base import RankTest, dtypes

import paddle
import paddle.distributed as dist

DTYPES = ["float16", "bfloat16", "float32", "int32", "int64"]
SHAPES = [(1,), (3, 17), (2, 5, 257)]
LONG = (2**18 + 3,)  # more than a library is likely to send in one piece
REDUCTIONS = {"SUM": np.sum, "MAX": np.max, "MIN": np.min, "PROD": np.prod}
collective_test = functools.partial(runtime_test, quick=False)  # they are no kernels


class TestCollectives(RankTest):
    def batches(self, make, *parts):
        """Arrays with a leading axis over the ranks."""
        for shape in SHAPES + [LONG] * (make.dtype == "float32"):
            values = make(self.ranks, *parts, *shape)
            if make.is_integer:  # too wide for a float32 or, in int64, an int32 on the way
                values[0] += 2**25 if make.dtype == "int32" else 2**54
            yield values

    def reductions(self, make, *parts):
        for values in self.batches(make, *parts):
            for name, reduce in REDUCTIONS.items():
                if name == "SUM" or values.size < LONG[0]:
                    expected = reduce(dtypes.widen(values), axis=0)
                    expected = expected.astype(make.dtype) if make.is_integer else expected
                    yield getattr(dist.ReduceOp, name), name, values[self.rank], expected

    def blank(self, like):
        """Make it before the operand: a copy to the card waits for the kernel that computes that."""
        return self.tensor(np.full_like(like, 77))

    @collective_test("xccl_all_reduce", *DTYPES)
    def test_all_reduce(self, make):
        with callbacks(self) as check:
            for operation, name, own, expected in self.reductions(make):
                dist.all_reduce(tensor := computed(self, own), operation)
                check(tensor, expected, f"the {name}", exact=name in ("MAX", "MIN"))

    @collective_test("xccl_reduce", *DTYPES)
    def test_reduce(self, make):
        with callbacks(self) as check:
            for number, (operation, name, own, expected) in enumerate(self.reductions(make)):
                root = (number + number // len(REDUCTIONS)) % self.ranks
                dist.reduce(tensor := computed(self, own), root, operation)
                if self.rank == root:
                    check(tensor, expected, f"the {name}", exact=name in ("MAX", "MIN"))

    @collective_test("xccl_reduce_scatter", *DTYPES)
    def test_reduce_scatter(self, make):
        with callbacks(self) as check:
            for operation, name, own, expected in self.reductions(make, self.ranks):
                share = self.blank(make.array(expected[:1]))
                dist.stream.reduce_scatter(share, computed(self, own), operation)
                check(share, expected[[self.rank]], f"the {name}", exact=name in ("MAX", "MIN"))

    @collective_test("xccl_broadcast", *DTYPES)
    def test_broadcast(self, make):
        with callbacks(self) as check:
            for values in self.batches(make):
                for root in range(self.ranks):
                    tensor = computed(self, values[self.rank])
                    alias = tensor.detach()
                    dist.broadcast(tensor, root)
                    check(alias, values[root], f"the memory that rank {root}'s values were to fill in place")

    @collective_test("xccl_all_gather", *DTYPES)
    def test_all_gather(self, make):
        with callbacks(self) as check:
            for values in self.batches(make, 1):
                gathered = self.blank(values[:, 0])
                dist.stream.all_gather(gathered, computed(self, values[self.rank]))
                check(gathered, values[:, 0], "the gathered tensor")

    @collective_test("xccl_all_to_all", *DTYPES)
    def test_all_to_all(self, make):
        with callbacks(self) as check:
            for values in self.batches(make, self.ranks):
                received = self.blank(values[0])
                dist.alltoall_single(received, computed(self, values[self.rank]))
                check(received, values[:, self.rank], "the received tensor")

    @collective_test("xccl_all_to_all")
    def test_all_to_all_uneven(self, make):
        sizes = 1 + np.arange(self.ranks**2).reshape(self.ranks, -1)  # from the row's rank to the column's
        parts = [[make(size, 17) for size in row] for row in sizes]
        expected = np.concatenate([row[self.rank] for row in parts])
        with callbacks(self) as check:
            received, sent = self.blank(expected), computed(self, np.concatenate(parts[self.rank]))
            dist.alltoall_single(received, sent, sizes[self.rank].tolist(), sizes[:, self.rank].tolist())
            check(received, expected, "the received tensor")

    @collective_test("xccl_send xccl_recv", *DTYPES)
    def test_send_and_receive(self, make):
        with callbacks(self) as check:
            for values in self.batches(make):
                for sender in range(self.ranks):
                    self.pass_on(sender, values[sender], self.tensor, check)
                    # Both ends work, so what goes wrong now is that the sender did not wait for its kernel.
                    of_the_sender = functools.partial(check, blamed=["xccl_send"])
                    self.pass_on(sender, -values[sender], functools.partial(computed, self), of_the_sender)

    def pass_on(self, sender, values, on_card, check):
        receiver = (sender + 1) % self.ranks
        if self.rank == sender:
            dist.send(on_card(values), receiver)
        elif self.rank == receiver:
            received = self.blank(values)
            dist.recv(received, sender)
            check(received, values, f"the tensor from rank {sender}")

    @collective_test("xccl_group_start xccl_group_end xccl_send xccl_recv")
    def test_grouped_sends_and_receives(self, make):
        """Around a ring, two tensors at a time. Neighbours differ in what they do first."""
        after, before = (self.rank + 1) % self.ranks, (self.rank - 1) % self.ranks
        with callbacks(self) as check:
            for values in self.batches(make, 2):
                received = [self.blank(part) for part in values[0]]
                sends = [dist.P2POp(dist.isend, computed(self, part), after) for part in values[self.rank]]
                receives = [dist.P2POp(dist.irecv, tensor, before) for tensor in received]
                for task in dist.batch_isend_irecv(receives + sends if self.rank % 2 else sends + receives):
                    task.wait()
                for number, (tensor, part) in enumerate(zip(received, values[before])):
                    check(tensor, part, f"tensor {number} from rank {before}")

    @collective_test("xccl_comm_init_rank xccl_all_reduce")
    def test_new_groups_beside_the_first(self, make):
        values = make(3, self.ranks, 1025)
        with callbacks(self) as check:
            groups = [dist.new_group(list(range(self.ranks))), None, dist.new_group([0, self.ranks - 1])]
            members = [slice(None), slice(None), [0, self.ranks - 1]]
            for group, batch, ranks in zip(groups, values, members):
                if self.rank in np.arange(self.ranks)[ranks]:
                    dist.all_reduce(tensor := computed(self, batch[self.rank]), group=group)
                    check(tensor, dtypes.widen(batch[ranks]).sum(0), "the sum in a group", exact=False)

    @collective_test("xccl_all_reduce")
    def test_asynchronous_calls_keep_their_order(self, make):
        values = make(3, self.ranks, 1025)
        with callbacks(self) as check:
            tensors = [computed(self, batch[self.rank]) for batch in values]
            tasks = [dist.all_reduce(tensor, sync_op=False) for tensor in tensors]
            for task, tensor, batch in reversed(list(zip(tasks, tensors, values))):
                task.wait()
                check(tensor + tensor, 2 * dtypes.widen(batch).sum(0), "twice the sum", exact=False)

    @collective_test("xccl_broadcast")
    def test_broadcast_of_lazy_parameters(self, make):
        weights, biases = make(self.ranks, 17, 5), make(self.ranks, 5)
        with callbacks(self) as check:
            with paddle.LazyGuard():
                initial = [paddle.nn.initializer.Assign(values[self.rank]) for values in (weights, biases)]
                layer = paddle.nn.Linear(17, 5, *initial)
            for parameter, values in zip(layer.parameters(), (weights, biases)):
                parameter.initialize()
                dist.broadcast(parameter, self.ranks - 1)
                check(parameter + parameter, 2 * values[-1], "twice the parameter", exact=False)
