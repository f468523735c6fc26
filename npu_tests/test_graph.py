"""Message passing and sampling on graphs, and the trees of recommender systems."""

import numpy as np

from npu_tests.families.kinds import whole
from npu_tests.families.legacy import dtype_code
from op_test_base import OpTest, Sample, Unspecified
from op_test_base.dtypes import FLOATS

from paddle import _C_ops, geometric

REDUCERS = {"sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min}
MESSAGES = {"add": np.add, "mul": np.multiply}
SIZES = ((5, 9, (7,)), (33, 35, (33,)), (16, 16, (2, 2, 2, 2)))  # nodes, edges, and the shape of a feature


def received(messages, targets, count, reduce):
    """Zeros where nothing arrives. The mean of integers is truncated."""
    out = np.zeros((count, *messages.shape[1:]), messages.dtype)
    if reduce == "sum":
        np.add.at(out, targets, messages)
        return out
    for target in np.unique(targets):
        out[target] = REDUCERS[reduce](messages[targets == target], 0)
    return out


class Passing(OpTest):
    """A subclass gives `sample(make, nodes, edges, feature, **attributes)`."""

    modes = ["dygraph", "static"]
    variants = [{"reduce_op": name} for name in REDUCERS]

    def samples(self, make):
        for attributes in self.variants:
            # An integer gradient of a mean is truncated in each of its terms, or in their sum.
            if not (make.gradient and make.is_integer and "mean" in attributes.values()):
                yield self.sample(make, *SIZES[0], **attributes)
        for sizes in SIZES[1:]:
            yield self.sample(make, *sizes, **self.variants[0])
        if make.is_float:
            sample = self.sample(make, *SIZES[0], **self.variants[0])
            sample.args[0][:, :2] = np.nan, np.inf
            yield sample.named("nan")

    def real_size_samples(self, make):
        for nodes, edges, width in make.lengths("nodes=3 edges=3..3 width"):
            yield self.sample(make, nodes, max(nodes, edges), (width,), **self.variants[0])

    def edges(self, make, nodes, count):
        """No two are the same, so no maximum is a tie."""
        pairs = np.unravel_index(make.rng.choice(nodes**2, count, replace=False), (nodes, nodes))
        return [ends.astype("int32" if nodes == 16 else "int64") for ends in pairs]


class TestSegmentPool(Passing):
    kernels = ["segment_pool", "segment_pool_grad"]
    differentiable = [0]
    modes = ["dygraph"]  # in a program, the size of the result is unknown to its upstream gradient

    def api(self, x, ids, reduce_op):
        return getattr(geometric, f"segment_{reduce_op}")(x, ids)

    def reference(self, x, ids, reduce_op):
        return received(x, ids, ids[-1] + 1, reduce_op)

    def sample(self, make, nodes, edges, feature, **attributes):
        return Sample(
            make.distinct(edges, *feature), np.sort(self.edges(make, nodes, edges)[0]), **attributes
        )


class TestSendURecv(Passing):
    api = geometric.send_u_recv
    kernels = ["send_u_recv", "send_u_recv_grad"]
    differentiable = [0]

    def reference(self, x, sources, targets, reduce_op):
        return received(x[sources], targets, len(x), reduce_op)

    def sample(self, make, nodes, edges, feature, **attributes):
        return Sample(make.distinct(nodes, *feature), *self.edges(make, nodes, edges), **attributes)


class TestSendUeRecv(Passing):
    api = geometric.send_ue_recv
    kernels = ["send_ue_recv", "send_ue_recv_grad"]
    differentiable = [0, 1]
    variants = [
        *({"message_op": "add"} | each for each in Passing.variants),
        {"message_op": "mul", "reduce_op": "sum"},
    ]

    def reference(self, x, y, sources, targets, message_op, reduce_op):
        return received(MESSAGES[message_op](x[sources], y), targets, len(x), reduce_op)

    def sample(self, make, nodes, edges, feature, **attributes):
        """Whole numbers, with the nodes' further apart than the edges reach: sums are exact, and never
        tie.
        """
        x = make.array(4 * np.argsort(make.rng.random((nodes, *feature)), 0) - 8)
        return Sample(
            x, whole(make, edges, *feature, low=-1, high=2), *self.edges(make, nodes, edges), **attributes
        ).together()


class TestSendUv(Passing):
    api = geometric.send_uv
    kernels = ["send_uv", "send_uv_grad"]
    differentiable = [0, 1]
    variants = [{"message_op": name} for name in MESSAGES]

    def reference(self, x, y, sources, targets, message_op):
        return MESSAGES[message_op](x[sources], y[targets])

    def sample(self, make, nodes, edges, feature, **attributes):
        return Sample(
            make(nodes, *feature), make(nodes, *feature), *self.edges(make, nodes, edges), **attributes
        ).together()


def renumbered(nodes, neighbours):
    """All nodes in the order in which they first appear, and each neighbour's place among them."""
    order = np.array(list(dict.fromkeys([*nodes, *neighbours])), nodes.dtype)
    return order, np.argsort(order)[np.searchsorted(np.sort(order), neighbours)].astype(nodes.dtype)


class Neighbourhood(OpTest):
    """The graph is in columns: the neighbours of node i are `rows[starts[i]:starts[i + 1]]`."""

    modes = ["dygraph", "static"]

    def graph(self, make, count, asked):
        linked = make.rng.random((count, count)) < 0.5
        linked[0], linked[1] = np.arange(count) < 1, True
        starts = np.cumsum([0, *linked.sum(1)])
        return make.array(np.nonzero(linked)[1]), make.array(starts), make.array(make.rng.permutation(asked))

    def neighbours(self, rows, starts, nodes):
        return [rows[starts[node] : starts[node + 1]] for node in nodes]

    def samples(self, make):
        for count, asked, size in ((9, 5, 3), (9, 5, 99), (65, 61, 19), (32, 16, 4)):
            yield Sample(*self.graph(make, count, asked), size)

    def real_size_samples(self, make):
        yield Sample(*self.graph(make, 513, 257), 259)


class TestSampleNeighbors(Neighbourhood):
    api = geometric.sample_neighbors
    kernels = ["graph_sample_neighbors"]

    def reference(self, rows, starts, nodes, size):
        counts = np.minimum(np.diff(starts)[nodes], size).astype("int32")
        return Unspecified([counts.sum()]), counts

    def verify(self, outputs, rows, starts, nodes, size):
        for drawn, offered in zip(
            np.split(outputs[0], np.cumsum(outputs[1])), self.neighbours(rows, starts, nodes)
        ):
            assert len(set(drawn)) == len(drawn) and set(drawn) <= set(offered), (
                f"{drawn} is no choice among {offered}"
            )


class TestWeightedSampleNeighbors(TestSampleNeighbors):
    """The first neighbour of each node outweighs all others by far, and must be drawn."""

    kernels = ["weighted_sample_neighbors"]

    def api(self, weights, rows, starts, nodes, size):
        return geometric.weighted_sample_neighbors(rows, starts, weights, nodes, size)

    def reference(self, weights, *graph):
        return super().reference(*graph)

    def verify(self, outputs, weights, rows, starts, nodes, size):
        super().verify(outputs, rows, starts, nodes, size)
        for drawn, node in zip(np.split(outputs[0], np.cumsum(outputs[1])), nodes):
            assert not len(drawn) or rows[starts[node]] in drawn, f"node {node} lost its heaviest neighbour"

    def samples(self, make):
        return map(self.weighted, super().samples(make))

    def weighted(self, sample):
        rows, starts = sample.args[:2]
        return Sample(
            np.where(np.isin(np.arange(len(rows)), starts), 1e20, 1).astype("float32"), *sample.args
        )

    def real_size_samples(self, make):
        return map(self.weighted, super().real_size_samples(make))


class TestReindexGraph(Neighbourhood):
    api = geometric.reindex_graph
    kernels = ["graph_reindex"]

    def reference(self, nodes, neighbours, counts):
        order, sources = renumbered(nodes, neighbours)
        return sources, np.repeat(np.arange(len(nodes), dtype=nodes.dtype), counts), order

    def samples(self, make):
        return map(self.gathered, super().samples(make))

    def gathered(self, sample):
        found = self.neighbours(*sample.args[:3])
        return Sample(sample.args[2], np.concatenate(found), np.array([len(each) for each in found], "int32"))

    def real_size_samples(self, make):
        return map(self.gathered, super().real_size_samples(make))


class TestKhopSampler(Neighbourhood):
    """One hop that takes every neighbour: the edges' two ends, the nodes, and the places of those asked
    for.
    """

    kernels = ["graph_khop_sampler"]

    def api(self, rows, starts, nodes, size):
        return _C_ops.graph_khop_sampler(rows, starts, nodes, None, [9999], False)[:4]

    def reference(self, rows, starts, nodes, size):
        found = self.neighbours(rows, starts, nodes)
        order, sources = renumbered(nodes, np.concatenate(found))
        places = np.arange(len(nodes), dtype=nodes.dtype)
        return sources[:, None], np.repeat(places, [len(each) for each in found])[:, None], order, places


class Tree(OpTest):
    except_dtypes = {"all": FLOATS}  # the nodes select the kernel, and must be integers
    modes = ["dygraph", "static"]


class TestTdmChild(Tree):
    """Each row of the table is an item (0 for an inner node), a layer, a parent and the children."""

    kernels = ["tdm_child"]
    axes = "n. -"

    def api(self, nodes, table):
        return _C_ops.tdm_child(nodes, table, 2, nodes.dtype)

    def reference(self, nodes, table):
        children = table[nodes[..., 0], 3:]
        return children[..., None, :], (table[children, 0] != 0).astype(nodes.dtype)[..., None, :]

    def samples(self, make):
        nodes = np.arange(16)  # node i has the children 2i and 2i + 1, and node 0 stands for none
        inner = (nodes > 0) & (nodes < 8)
        table = make.array(
            np.stack(
                [nodes * (nodes >= 8), 0 * nodes, nodes // 2, 2 * nodes * inner, (2 * nodes + 1) * inner], 1
            )
        )
        for count in (17, 1031, 256):
            yield Sample(make.indices(16, count, 1, dtype=make.dtype), table)


class TestTdmSampler(Tree):
    """For each layer, the node on the item's path and then another of that layer: labelled 1 and 0, and
    all valid.
    """

    kernels = ["tdm_sampler"]
    axes = "n. - -"

    def api(self, items, paths, layers):
        return _C_ops.tdm_sampler(items, paths, layers, True, [1, 1], [0, 4, 12], 0, dtype_code(items.dtype))

    def reference(self, items, paths, layers):
        labels = np.resize([1, 0], (len(items), 4)).astype(items.dtype)
        return Unspecified(labels.shape), labels, np.ones_like(labels)

    def verify(self, outputs, items, paths, layers):
        own, others = outputs[0][:, ::2], outputs[0][:, 1::2]
        np.testing.assert_array_equal(own, paths[items[:, 0]], "not the item's path")
        assert (
            (others != own).all()
            and (((others - 1) // 4 > 0) == [False, True]).all()
            and ((others > 0) & (others < 13)).all()
        ), "not another node of the same layer"

    def samples(self, make):
        leaves = np.arange(8)  # the layers are the nodes 1 to 4, and 5 to 12
        for count in (17, 259, 64):
            items = make.indices(8, count, 1, dtype=make.dtype)
            yield Sample(
                items,
                make.array(np.stack([leaves // 2 + 1, leaves + 5], 1)),
                make.array(np.arange(1, 13)[:, None]),
            )
