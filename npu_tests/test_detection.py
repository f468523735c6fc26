"""Boxes and regions of interest: roi_align, roi_pool, box_coder, prior_box and nms."""

import math

import numpy as np

from npu_tests.families.windows import per_axis, pixel_weights
from op_test_base import OpTest, Sample

from paddle.vision import ops


def boxes_within(make, count, reach, smallest=1, largest=None):
    """Rows of (x1, y1, x2, y2) that start between 0 and `reach`."""
    corners = make.rng.uniform(0, reach, (count, 2))
    return make.array(
        np.hstack([corners, corners + make.rng.uniform(smallest, largest or reach, (count, 2))])
    )


class RegionPooling(OpTest):
    dtypes = ["float32", "float64"]
    differentiable = [0]

    def reference(self, x, boxes, counts, output_size, spatial_scale=1.0, **attributes):
        bins = per_axis(output_size, 2)
        regions = [
            self.pool(image, box.reshape(2, 2).T[::-1] * spatial_scale, bins, **attributes)
            for image, box in zip(np.repeat(x, counts, 0), boxes)
        ]
        return np.reshape(regions, (len(boxes), x.shape[1], *bins))

    def sample(self, make, shape, counts, output_size, **attributes):
        # Odd fractions, so that no edge, size or sampling point sits where the result jumps.
        starts = make.rng.integers(0, min(shape[2:]) - 1, (sum(counts), 2)) + 0.13
        ends = starts + make.rng.integers(1, 6, starts.shape) + 0.21
        boxes = make.array(np.hstack([starts, ends]) / attributes.get("spatial_scale", 1))
        return Sample(make.distinct(*shape), boxes, np.array(counts, "int32"), output_size, **attributes)

    def samples(self, make):
        yield self.sample(make, (2, 3, 9, 7), [2, 3], (2, 4))
        yield self.sample(make, (2, 3, 9, 7), [2, 3], (2, 4), spatial_scale=0.25)
        yield self.sample(make, (3, 2, 5, 6), [1, 0, 2], 1)
        yield self.sample(make, (1, 17, 9, 7), [9], (4, 2))
        yield self.sample(make, (1, 16, 4, 4), [4], 2)
        yield self.sample(make, (1, 2, 4, 4), [0], 2).named("no boxes")

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 4, 4), make(2, 3), np.array([2], "int32"), 2).raises(ValueError)


class TestRoiAlign(RegionPooling):
    api = ops.roi_align
    kernels = ["roi_align", "roi_align_grad"]

    def pool(self, image, edges, bins, sampling_ratio=-1, aligned=True):
        def weights(start, end, count, size):
            length = end - start if aligned else max(end - start, 1)
            points = sampling_ratio if sampling_ratio > 0 else math.ceil(length / count)
            positions = start - 0.5 * aligned + (np.arange(count * points) + 0.5) * length / (count * points)
            # Up to a pixel outside, a point takes the value of the border; farther out it counts as zero.
            near = (positions >= -1) & (positions <= size)
            shares = pixel_weights(np.clip(positions, 0, size - 1), size) * near[:, None]
            return shares.reshape(count, points, size).mean(1)

        rows, columns = map(weights, *edges.T, bins, image.shape[1:])
        return rows @ image @ columns.T

    def samples(self, make):
        yield from super().samples(make)
        for attributes in ({"aligned": False}, {"sampling_ratio": 3}):
            yield self.sample(make, (2, 3, 9, 7), [2, 3], (2, 4), **attributes)
        boxes, counts = (
            make.array([[1.25, 2.125, 1.5, 2.75], [-2.75, -1.875, 2.5, 3]]),
            np.array([2], "int32"),
        )
        yield Sample(make(1, 2, 5, 5), boxes, counts, 3, aligned=False)
        yield Sample(make(1, 2, 5, 5), boxes[1:], counts - 1, 3).named("partly outside")
        yield Sample(make(1, 2, 5, 5), boxes[:1], counts - 1, 3).named("smaller than a pixel")
        x = make(1, 3, 2, 2)
        x[0, :2, 0, 0] = np.nan, np.inf
        yield Sample(x, make.array([[0.75, 0.75, 1.25, 1.25]]), np.array([1], "int32"), 2).named("nan")


class TestRoiPool(RegionPooling):
    api = ops.roi_pool
    kernels = ["roi_pool", "roi_pool_grad"]
    exact = True

    def pool(self, image, edges, bins):
        def spans(start, end, count):
            length = max(end - start + 1, 1)
            for index in range(count):
                yield slice(start + index * length // count, start - (-(index + 1) * length // count))

        rows, columns = (list(spans(*ends, count)) for ends, count in zip(np.round(edges).astype(int), bins))
        out = np.zeros((len(image), *bins))
        for row, column in np.ndindex(*bins):
            if (pixels := image[:, rows[row], columns[column]]).size:
                out[:, row, column] = pixels.max((1, 2))
        return out


def centres_and_sizes(boxes, box_normalized):
    sizes = boxes[..., 2:] - boxes[..., :2] + (not box_normalized)
    return boxes[..., :2] + sizes / 2, sizes


class TestBoxCoder(OpTest):
    api = ops.box_coder
    kernels = ["box_coder"]
    dtypes = ["float16", "float32", "float64"]

    def reference(
        self, priors, variances, targets, code_type="encode_center_size", box_normalized=True, axis=0
    ):
        priors, variances = (np.expand_dims(np.atleast_2d(array), axis) for array in (priors, variances))
        centres, sizes = centres_and_sizes(priors, box_normalized)
        if code_type == "encode_center_size":
            targets = targets[:, None]
            shifts = ((targets[..., :2] + targets[..., 2:]) / 2 - centres) / sizes
            growth = np.log(np.abs(centres_and_sizes(targets, box_normalized)[1] / sizes))
            return np.concatenate([shifts, growth], -1) / variances
        codes = targets * variances
        centres, sizes = centres + codes[..., :2] * sizes, np.exp(codes[..., 2:]) * sizes
        return np.concatenate([centres - sizes / 2, centres + sizes / 2 - (not box_normalized)], -1)

    def samples(self, make):
        def priors(count):
            return boxes_within(make, count, 4) - make.array(2), make(count, 4, low=0.25, high=1)

        shared, decode = [0.125, 0.25, 0.5, 0.75], "decode_center_size"
        for normalised in (True, False):
            yield Sample(*priors(5), boxes_within(make, 3, 4), box_normalized=normalised)
            for axis in (0, 1):
                yield Sample(*priors(5), make(5, 5, 4), decode, box_normalized=normalised, axis=axis)
        yield Sample(priors(5)[0], shared, boxes_within(make, 3, 4))
        yield Sample(priors(3)[0], shared, make(3, 7, 4), decode, axis=1).named(
            "decode with listed variances"
        )
        yield Sample(*priors(17), boxes_within(make, 19, 4))
        yield Sample(*priors(257), make(1, 257, 4), decode)
        yield Sample(*priors(16), make(4, 16, 4), decode)
        yield Sample(*priors(2), make.array([[[np.nan, 1, 0, 1], [0, 1, -np.inf, 1]]]), decode).named("nan")
        yield Sample(*priors(3), make(0, 4)).named("no targets")

    def invalid_samples(self, make):
        yield Sample(make(3, 5), make(3, 5), make(2, 4)).raises(ValueError)


class TestPriorBox(OpTest):
    api = ops.prior_box
    kernels = ["prior_box"]
    dtypes = ["float16", "float32", "float64"]

    def reference(
        self,
        features,
        image,
        min_sizes,
        max_sizes=(),
        aspect_ratios=(),
        variance=(0.1, 0.1, 0.2, 0.2),
        flip=False,
        clip=False,
        steps=None,
        offset=0.5,
        min_max_aspect_ratios_order=False,
    ):
        ratios = [each for ratio in aspect_ratios for each in (ratio, 1 / ratio)[: 1 + flip] if each != 1]
        shapes = []
        for index, size in enumerate(min_sizes):
            oblongs = [(size * ratio**0.5, size / ratio**0.5) for ratio in dict.fromkeys(ratios)]
            large = [((size * max_sizes[index]) ** 0.5,) * 2] if max_sizes else []
            shapes += [(size, size), *(large + oblongs if min_max_aspect_ratios_order else oblongs + large)]
        extent, cells = np.array(image.shape[:1:-1]), features.shape[2:]
        columns_and_rows = np.stack(np.indices(cells)[::-1], -1)[:, :, None]
        centres, halves = (columns_and_rows + offset) * (steps or extent / cells[::-1]), np.array(shapes) / 2
        boxes = np.concatenate([(centres - halves) / extent, (centres + halves) / extent], -1)
        variances = np.broadcast_to(np.float32(variance).astype("float64"), boxes.shape)
        return np.clip(boxes, 0, 1) if clip else boxes, variances

    def samples(self, make):
        varied = {"max_sizes": [8.0, 18.0], "aspect_ratios": [4.0, 1.0, 0.0625]}
        for attributes in (
            varied,
            {},
            {**varied, "flip": True},
            {**varied, "min_max_aspect_ratios_order": True},
            {"clip": True},
            {"steps": [3.0, 1.5], "offset": 0.25},
            {"variance": [0.125, 0.25, 0.5, 0.75]},
        ):
            yield Sample(make(1, 2, 3, 5), make(1, 1, 11, 19), [2.0, 8.0], **attributes)
        yield Sample(make(2, 1, 17, 19), make(2, 1, 33, 35), [4.0])
        yield Sample(make(1, 4, 8, 8), make(1, 1, 16, 16), [4.0])
        yield Sample(make.extremes(1, 1, 3, 3), make.extremes(1, 1, 4, 4), [2.0]).named(
            "only the sizes count"
        )

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 3, 5), make(1, 1, 11, 19), [4.0], [2.0]).raises(ValueError)


def overlaps(boxes):
    """Intersection over union, of every pair."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    shared = np.maximum(np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts), 0).prod(-1)
    areas = (ends - starts).prod(-1)
    return shared / (areas[:, None] + areas - shared)


class TestNms(OpTest):
    api = ops.nms
    kernels = ["nms"]
    dtypes = ["float32", "float64"]

    def reference(
        self, boxes, iou_threshold=0.3, scores=None, category_idxs=None, categories=None, top_k=None
    ):
        rivals = overlaps(boxes) > iou_threshold
        if categories:
            rivals &= category_idxs[:, None] == category_idxs
        kept = []
        for index in range(len(boxes)) if scores is None else np.argsort(-scores):
            if not rivals[index, kept].any():
                kept.append(index)
        return np.array(kept[:top_k], "int64")

    def samples(self, make):
        def boxes(count):
            # Whole coordinates: no overlap is within rounding of these thresholds.
            return np.round(boxes_within(make, count, 12, 3, 8))

        for threshold in (0.3001, 0.0501, 0.7001):
            yield Sample(boxes(33), threshold)
        for count in (1, 64, 65, 259):
            yield Sample(boxes(count), 0.3001)
        yield Sample(make.array([[0, 0, 2, 2], [0, 0, 2, 1], [0, 0, 2, 2]]), 0.5).named("at the threshold")
        yield Sample(boxes(33), 0.3001, make.distinct(33))
        classes = make.indices(3, 33)
        yield Sample(boxes(33), 0.3001, make.distinct(33), classes, [0, 1, 2], 7).only_in("dygraph")

    def invalid_samples(self, make):
        yield Sample(make(3, 5)).raises(ValueError)
