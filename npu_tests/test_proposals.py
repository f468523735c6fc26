"""The steps of a detector that choose among scored boxes."""

import numpy as np

from npu_tests.families.boxes import boxes_within, centres_and_sizes, overlaps, survivors
from npu_tests.families.sequences import as_rows, each
from op_test_base import OpTest, Sample, legacy_op
from op_test_base.dtypes import HALVES

from paddle import _C_ops
from paddle.vision import ops

# With whole coordinates, no overlap is within rounding of this.
THRESHOLD = 0.3001


def whole_boxes(make, *shape):
    """No two are the same."""
    choices = (12, 12, 6, 6)
    left, top, width, height = np.unravel_index(
        make.rng.choice(np.prod(choices), shape, replace=False), choices
    )
    return make.array(np.stack([left, top, left + width + 3, top + height + 3], -1))


def scores(make, *shape):
    """Positive, and no two equal."""
    values = make.distinct(2 * np.prod(shape))
    return values[values > 0].reshape(shape)


class Suppression(OpTest):
    """`boxes` is [image, box, 4] and `scores` [image, class, box].

    The result has rows of class, score, box.
    """

    modes = ["dygraph", "static"]
    variants = (
        {},
        {"least": 1.3},
        {"per_class": 5},
        {"per_image": 7},
        {"normalized": False},
        {"background": 1},
    )

    def reference(
        self, boxes, scores, least=0.0, per_class=-1, per_image=-1, normalized=True, background=-1, **rest
    ):
        rows, places = [], []
        for image, (corners, table) in enumerate(zip(boxes, scores)):
            found = []
            for label in np.delete(np.arange(len(table)), [background] * (background >= 0)):
                order = np.argsort(-table[label])[: (table[label] > least).sum()][
                    : None if per_class < 0 else per_class
                ]
                kept = self.suppress(overlaps(corners, normalized), order, table[label], **rest)
                found += [(label, score, index) for index, score in kept]
            found = self.arranged(
                sorted(found, key=lambda row: -row[1])[: None if per_image < 0 else per_image]
            )
            rows.append([(label, score, *corners[index]) for label, score, index in found])
            places += [[image * len(corners) + index] for _, _, index in found]
        return (
            np.concatenate(rows),
            np.array(places, "int32"),
            np.array([len(part) for part in rows], "int32"),
        )

    def samples(self, make):
        for attributes in self.variants:
            yield Sample(whole_boxes(make, 2, 17), scores(make, 2, 3, 17), **attributes)
        yield Sample(whole_boxes(make, 1, 259), scores(make, 1, 1, 259), per_class=65)
        yield Sample(whole_boxes(make, 1, 64), scores(make, 1, 4, 64), per_class=16)

    def real_size_samples(self, make):
        yield Sample(whole_boxes(make, 1, 1025), scores(make, 1, 1, 1025), per_class=257)
        yield Sample(whole_boxes(make, 1, 3), scores(make, 1, 257, 3))
        yield Sample(whole_boxes(make, 257, 3), scores(make, 257, 1, 3))


class TestMulticlassNms3(Suppression):
    kernels = ["multiclass_nms3"]

    def api(self, boxes, scores, least=0.0, per_class=-1, per_image=-1, normalized=True, background=-1):
        return _C_ops.multiclass_nms3(
            boxes, scores, None, least, per_class, per_image, THRESHOLD, normalized, 1.0, background
        )

    def suppress(self, overlap, order, scores):
        return [(index, scores[index]) for index in survivors(overlap > THRESHOLD, order)]

    def arranged(self, rows):
        return sorted(rows, key=lambda row: row[0])


class TestMatrixNms(Suppression):
    """No box is dropped: its score decays with its overlaps.

    Rounding may reorder the rows, so they are sorted.
    """

    kernels = ["matrix_nms"]
    modes = ["dygraph"]
    variants = [*(each for each in Suppression.variants if "per_image" not in each), {"sigma": 1.5}]

    def api(self, boxes, scores, least=0.0, per_class=-1, normalized=True, background=-1, sigma=0.0):
        rows, places, counts = _C_ops.matrix_nms(
            boxes, scores, least, per_class, -1, -1.0, bool(sigma), sigma, background, normalized
        )
        order = np.lexsort([places.numpy()[:, 0], rows.astype("float32").numpy()[:, 0]]).tolist()
        return rows[order], places[order], counts

    def reference(self, *args, **kwargs):
        rows, places, counts = super().reference(*args, **kwargs)
        order = np.lexsort([places[:, 0], rows[:, 0]])
        return rows[order], places[order], counts

    def suppress(self, overlap, order, scores, sigma=0.0):
        above = np.triu(overlap[np.ix_(order, order)], 1)
        worst = above.max(0, initial=0)[:, None]
        decays = np.exp((worst**2 - above**2) * sigma) if sigma else (1 - above) / (1 - worst)
        return zip(
            order, scores[order] * np.where(np.tri(len(order), dtype=bool), 1, decays).min(0, initial=1)
        )

    def arranged(self, rows):
        return rows


class TestGenerateProposals(OpTest):
    """Moves each anchor by its deltas, clips it to the image, drops the small ones and suppresses the
    rest.
    """

    kernels = ["generate_proposals"]
    modes = ["dygraph", "static"]
    variants = ({}, {"before": 9}, {"after": 3}, {"least": 5.5}, {"in_pixels": False})

    def api(self, *arrays, before=99, after=99, least=1.0, in_pixels=True):
        return ops.generate_proposals(*arrays, before, after, THRESHOLD, least, 1.0, in_pixels, True)

    def reference(
        self, scores, deltas, images, anchors, variances, before=99, after=99, least=1.0, in_pixels=True
    ):
        found = []
        centres, sizes = centres_and_sizes(anchors.reshape(-1, 4), not in_pixels)
        for chances, moves, extent in zip(scores, deltas, images):
            chances, moves = chances.transpose(1, 2, 0).ravel(), moves.transpose(1, 2, 0).reshape(-1, 4)
            moves = moves * variances.reshape(-1, 4)
            middles, halves = centres + moves[:, :2] * sizes, np.exp(moves[:, 2:]) * sizes / 2
            boxes = np.hstack([middles - halves, middles + halves - in_pixels])
            boxes = np.clip(boxes, 0, np.tile(extent[1::-1], 2) - in_pixels)
            order = np.argsort(-chances)[:before]
            order = order[(centres_and_sizes(boxes[order], not in_pixels)[1] >= least).all(1)]
            kept = survivors(overlaps(boxes, not in_pixels) > THRESHOLD, order)[:after]
            found.append((boxes[kept], chances[kept, None], np.array([len(kept)], "int32")))
        return [np.concatenate(parts) for parts in zip(*found)]

    def sample(self, make, batch, anchors, *cells, **attributes):
        """The boxes move by quarters of their size and keep it, so their overlaps are exact."""
        deltas = make(batch, anchors, 4, *cells, low=-1, high=1, dtype="int32") * np.reshape(
            [1, 1, 0, 0], (4, 1, 1)
        )
        return Sample(
            scores(make, batch, anchors, *cells),
            make.array(deltas.reshape(batch, -1, *cells)),
            make.array([[17, 19], [18, 16]][:batch]),
            whole_boxes(make, *cells, anchors),
            make.array(np.full((*cells, anchors, 4), 0.25)),
            **attributes,
        )

    def samples(self, make):
        for attributes in self.variants:
            yield self.sample(make, 2, 3, 3, 5, **attributes)
        yield self.sample(make, 1, 3, 9, 11)
        yield self.sample(make, 1, 4, 4, 4)
        grown = self.sample(make, 1, 1, 1, 1)
        grown.args[1][...] = make(1, 4, 1, 1, low=0.25, high=1)
        yield grown.named("a box that grows")

    def real_size_samples(self, make):
        for anchors, *cells in make.lengths("anchors=..513 rows=..513 columns=..513"):
            yield self.sample(make, 1, anchors, *cells, before=2000)


class TestLegacyGenerateProposals(TestGenerateProposals):
    kernels = ["legacy_generate_proposals"]
    modes = ["legacy"]
    variants = TestGenerateProposals.variants[:-1]

    def api(self, *arrays, before=99, after=99, least=1.0):
        slots = ["Scores", "BboxDeltas", "ImInfo", "Anchors", "Variances"], ["RpnRois", "RpnRoiProbs"]
        limits = {"pre_nms_topN": before, "post_nms_topN": after, "min_size": least, "nms_thresh": THRESHOLD}
        return [
            as_rows(result, arrays[0].dtype)
            for result in legacy_op("generate_proposals", *slots)(*arrays, eta=1.0, **limits)
        ]

    def reference(self, *args, **kwargs):
        return super().reference(*args, **kwargs)[:2]

    def sample(self, make, *sizes, **attributes):
        scores, deltas, images, *rest = super().sample(make, *sizes).args
        return Sample(
            scores, deltas, np.pad(images, [(0, 0), (0, 1)], constant_values=1), *rest, **attributes
        )


class TestDistributeFpnProposals(OpTest):
    """Sorts boxes into levels 2 to 4 by their size, and tells where each went."""

    kernels = ["distribute_fpn_proposals"]
    modes = ["dygraph"]  # a program cannot hand over a result that has sequence lengths
    exact = True

    def api(self, boxes, counts, scale, in_pixels):
        return ops.distribute_fpn_proposals(boxes, 2, 4, 3, scale, in_pixels, counts)

    def reference(self, boxes, counts, scale, in_pixels):
        sides = np.sqrt(centres_and_sizes(boxes, not in_pixels)[1].prod(1))
        levels = np.clip(np.floor(np.log2(sides / scale + 1e-6) + 3), 2, 4)
        places = np.argsort(np.argsort(levels, kind="stable")).astype("int32")[:, None]
        per_image = [
            np.array([(part == level).sum() for part in each(levels, counts)], "int32") for level in (2, 3, 4)
        ]
        return [boxes[levels == level] for level in (2, 3, 4)], places, per_image

    def samples(self, make):
        for counts, scale, in_pixels in (
            ([9, 8], 7, False),
            ([9, 8], 7, True),
            ([9, 8], 5, False),
            ([259], 7, False),
            ([32, 32], 7, False),
        ):
            boxes = np.round(boxes_within(make, sum(counts), 12, 1, 20))
            boxes[:3] = [[0, 0, side, side] for side in (2, 8, 30)]  # one for each level
            yield Sample(boxes, np.array(counts, "int32"), scale, in_pixels)

    def real_size_samples(self, make):
        for (count,) in make.lengths("count"):
            yield Sample(np.round(boxes_within(make, count, 12, 1, 20)), np.array([count], "int32"), 7, False)


class TestCollectFpnProposals(OpTest):
    """The best boxes of all levels, by image."""

    kernels = ["collect_fpn_proposals"]
    modes = ["dygraph"]
    exact = True

    def api(self, boxes, scores, counts, kept):
        return _C_ops.collect_fpn_proposals(boxes, scores, counts, kept)

    def reference(self, boxes, scores, counts, kept):
        images = np.concatenate([np.repeat(np.arange(len(level)), level) for level in counts])
        best = np.argsort(-np.concatenate(scores)[:, 0])[:kept]
        best = best[np.argsort(images[best], kind="stable")]
        return np.concatenate(boxes)[best], np.bincount(images[best]).astype("int32")

    def samples(self, make):
        for counts, kept in (
            ([[3, 4], [5, 2]], 11),
            ([[3, 4], [5, 2]], 99),
            ([[130, 129], [1, 2]], 257),
            ([[32, 32]], 64),
        ):
            sizes = [sum(level) for level in counts]
            chances = each(scores(make, sum(sizes), 1), sizes)
            yield Sample([make(size, 4) for size in sizes], chances, list(np.array(counts, "int32")), kept)

    def real_size_samples(self, make):
        for (count,) in make.lengths("count=2..4097" if make.dtype in HALVES else "count=2"):
            yield Sample([make(count, 4)], [scores(make, count, 1)], [np.array([count], "int32")], count - 1)


class TestBipartiteMatch(OpTest):
    """Pairs the nearest row and column, again and again.

    With a threshold, the other columns take their best row.
    """

    kernels = ["bipartite_match"]
    modes = ["dygraph", "static"]
    exact = True

    def api(self, nearness, threshold=None):
        return _C_ops.bipartite_match(
            nearness, "per_prediction" if threshold else "bipartite", threshold or 0.5
        )

    def reference(self, nearness, threshold=None):
        rows, left = np.full(nearness.shape[1], -1, "int32"), nearness.copy()
        while left.any():
            row, column = np.unravel_index(left.argmax(), left.shape)
            rows[column], left[row], left[:, column] = row, 0, 0
        if threshold:
            rows = np.where((rows < 0) & (nearness.max(0) >= threshold), nearness.argmax(0), rows).astype(
                "int32"
            )
        return rows[None], np.where(rows < 0, 0, nearness[rows, np.arange(len(rows))])[None]

    def samples(self, make):
        for shape, threshold in (
            ((3, 17), None),
            ((3, 17), 0.3),
            ((17, 3), None),
            ((4, 259), 0.3),
            ((16, 16), None),
        ):
            x = scores(make, *shape)
            yield Sample(x / x.max(), threshold)

    def real_size_samples(self, make):
        for shape in make.lengths("rows=..1025 columns=..1025" if make.dtype in HALVES else "rows columns"):
            x = scores(make, *shape)
            yield Sample(x / x.max())
