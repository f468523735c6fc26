"""Boxes and regions of interest: pooling over them, coding them, and laying them out."""

import math

import numpy as np
from scipy.special import expit

from npu_tests.families.boxes import boxes_within, centres_and_sizes, overlaps, survivors
from npu_tests.families.sequences import as_sequences
from npu_tests.families.windows import per_axis, pixel_weights
from op_test_base import OpTest, Sample, legacy_op

from paddle import _C_ops
from paddle.vision import ops


class RegionPooling(OpTest):
    differentiable = [0]

    def api(self, x, boxes, *args, **attributes):
        # The gradient for integers is verified in float64, and the boxes must follow.
        return type(self).function(x, boxes.astype(x.dtype), *args, **attributes)

    def reference(self, x, boxes, counts, output_size, spatial_scale=1.0, **attributes):
        bins = per_axis(output_size, 2)
        regions = [
            self.pool(image, box.reshape(2, 2).T[::-1] * spatial_scale, bins, **attributes)
            for image, box in zip(np.repeat(x, counts, 0), boxes)
        ]
        return np.reshape(regions, (len(boxes), x.shape[1], *bins)).astype(x.dtype)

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

    def real_size_samples(self, make):
        for batch, channels, height, width, boxes in make.lengths("n=1 c=1 h=3 w=3 boxes=2..4097"):
            yield self.sample(make, (batch, channels, height, width), [0] * (batch - 1) + [boxes], 2)

    def invalid_samples(self, make):
        yield Sample(make(1, 2, 4, 4), make(2, 3), np.array([2], "int32"), 2).raises(ValueError)


class TestRoiAlign(RegionPooling):
    function = ops.roi_align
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

    def real_size_samples(self, make):
        return () if make.is_integer else super().real_size_samples(make)  # whose points lie between pixels

    def samples(self, make):
        if make.is_integer:  # every point lies on a pixel
            boxes, counts = make.array([[0, 0, 4, 4]]), np.array([1], "int32")
            yield Sample(make(1, 2, 5, 5), boxes, counts, 2, sampling_ratio=1, aligned=False).named(
                "integers"
            )
            return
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
    function = ops.roi_pool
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


class TestPsroiPool(RegionPooling):
    """Each bin is the mean over its pixels, in channels of its own."""

    function = ops.psroi_pool
    kernels = ["psroi_pool", "psroi_pool_grad"]
    modes = ["dygraph", "static"]

    def reference(self, x, boxes, counts, output_size, spatial_scale=1.0):
        bins = per_axis(output_size, 2)
        images = np.repeat(x, counts, 0).reshape(len(boxes), x.shape[1] // np.prod(bins), *bins, *x.shape[2:])
        edges = (np.floor(boxes + 0.5) + [0, 0, 1, 1]) * spatial_scale
        weights = []
        for start, end, count, size in zip(edges.T[1::-1], edges.T[:1:-1], bins, x.shape[2:]):
            cuts, pixels = np.linspace(start, end, count + 1).T[..., None], np.arange(size)
            inside = (pixels >= np.floor(cuts[:, :-1])) & (pixels < np.ceil(cuts[:, 1:]))
            weights.append(inside / np.maximum(inside.sum(-1, keepdims=True), 1))
        return np.einsum("rcijhw,rih,rjw->rcij", images, *weights)

    def sample(self, make, shape, counts, output_size, **attributes):
        channels = (shape[1] if shape[1] > 99 else min(shape[1] + 1, 3)) * np.prod(per_axis(output_size, 2))
        return super().sample(make, (shape[0], channels, *shape[2:]), counts, output_size, **attributes)


class TestBoxCoder(OpTest):
    api = ops.box_coder
    kernels = ["box_coder"]
    axes = "p. p. t."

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
    axes = "nchw -"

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


class TestAnchorGenerator(OpTest):
    """Boxes of each ratio and size around the middle of each cell, and their variances."""

    api = legacy_op("anchor_generator", ["Input"], ["Anchors", "Variances"])
    kernels = ["anchor_generator"]
    modes = ["legacy"]
    axes = "nchw"

    def reference(self, features, anchor_sizes, aspect_ratios, variances, stride, offset):
        stride, ratios = np.array(stride), np.array(aspect_ratios)
        widths = np.round(np.sqrt(stride.prod() / ratios))
        sizes = np.stack([widths, np.round(widths * ratios)], -1)[:, None] * np.outer(
            anchor_sizes, 1 / stride
        )
        centres = np.stack(np.indices(features.shape[2:])[::-1], -1)[:, :, None] * stride + offset * (
            stride - 1
        )
        halves = (sizes.reshape(-1, 2) - 1) / 2
        anchors = np.concatenate([centres - halves, centres + halves], -1)
        return anchors, np.broadcast_to(variances, anchors.shape)

    def samples(self, make):
        usual = {
            "anchor_sizes": [8.0, 32.0],
            "aspect_ratios": [0.25, 1.0, 2.0],
            "stride": [16.0, 16.0],
            "offset": 0.5,
        }
        for shape, attributes in (
            ((3, 5), {}),
            ((3, 5), {"stride": [8.0, 4.0], "offset": 0.25}),
            ((9, 7), {}),
            ((8, 8), {}),
        ):
            yield Sample(make(1, 2, *shape), variances=[0.125, 0.25, 0.5, 0.75], **usual | attributes)


class TestBoxClip(OpTest):
    """Each row of `images` is a height, a width and the scale by which they were enlarged."""

    kernels = ["box_clip"]
    modes = ["dygraph"]
    exact = True

    def api(self, boxes, images, counts):
        return _C_ops.box_clip(as_sequences(boxes, counts), images)

    def reference(self, boxes, images, counts):
        ends = np.round(images[:, 1::-1] / images[:, 2:]) - 1
        return np.clip(boxes, 0, np.repeat(np.tile(ends, 2), counts, 0))

    def samples(self, make):
        for counts in ([2, 3], [256, 3], [32, 32]):
            yield Sample(make(sum(counts), 4, low=-4, high=20), make.array([[20, 30, 2], [7, 9, 1]]), counts)

    def real_size_samples(self, make):
        for (count,) in make.lengths("count"):
            yield Sample(
                make(count + 3, 4, low=-4, high=20), make.array([[20, 30, 2], [7, 9, 1]]), [count, 3]
            )


class TestYoloBox(OpTest):
    api = ops.yolo_box
    kernels = ["yolo_box"]
    modes = ["dygraph", "static"]
    axes = "n.hw n. n=1"

    def reference(self, x, images, anchors, classes, threshold, stride, clip_bbox=True, scale_x_y=1.0):
        cells = np.array(x.shape[:1:-1])
        fields = np.moveaxis(x.reshape(len(x), -1, 5 + classes, *x.shape[2:]), 2, -1)
        places = np.stack(np.indices(x.shape[2:])[::-1], -1)
        centres = (places + (expit(fields[..., :2]) - 0.5) * scale_x_y + 0.5) / cells
        halves = np.exp(fields[..., 2:4]) * np.reshape(anchors, (-1, 1, 1, 2)) / (stride * cells) / 2
        extent = images[:, None, None, None, ::-1]
        starts, ends = (centres - halves) * extent, (centres + halves) * extent
        if clip_bbox:
            starts, ends = np.maximum(starts, 0), np.minimum(ends, extent - 1)
        confidence = expit(fields[..., 4:5])
        results = np.concatenate([starts, ends], -1), confidence * expit(fields[..., 5:])
        return [(each * (confidence >= threshold)).reshape(len(x), -1, each.shape[-1]) for each in results]

    def samples(self, make):
        def sample(batch, classes, size, threshold=0.5, **attributes):
            x, images = (
                make(batch, 2 * (5 + classes), *size, avoid=[0]),
                make(batch, 2, low=20, high=60, dtype="int32"),
            )
            return Sample(x, images, [10, 13, 33, 23], classes, threshold, 8, **attributes)

        for attributes in ({}, {"clip_bbox": False}, {"scale_x_y": 1.25}, {"threshold": 0.0}):
            yield sample(2, 3, (5, 3), **attributes)
        yield sample(1, 4, (13, 11))
        yield sample(2, 3, (4, 4))


class TestYoloLoss(OpTest):
    """Judged by Paddle's CPU."""

    api = ops.yolo_loss
    kernels = ["yolo_loss", "yolo_loss_grad"]
    modes = ["dygraph", "static"]
    differentiable = [0]
    axes = "n... n.. n. n=..1025"

    def samples(self, make):
        def sample(batch, size, mask=(0, 1), **attributes):
            # Each box lies well inside a cell of its own.
            cells = np.stack([make.rng.permutation(size)[:3] for _ in range(2 * batch)]).reshape(batch, 2, 3)
            centres = (cells.swapaxes(1, 2) + make.rng.uniform(0.2, 0.8, (batch, 3, 2))) / size
            boxes = np.concatenate(
                [centres, np.resize([10, 12, 30, 24, 16, 44], (batch, 3, 2)) / (8 * size)], -1
            )
            x, labels = make(batch, 8 * len(mask), size, size), make.indices(3, batch, 3, dtype="int32")
            return Sample(
                x,
                make.array(boxes),
                labels,
                [10, 13, 33, 23, 16, 40],
                list(mask),
                3,
                0.96875,
                8,
                **attributes,
            )

        for attributes in (
            {},
            {"mask": (1, 2)},
            {"use_label_smooth": False},
            {"gt_score": make(2, 3, low=0.5, high=1)},
        ):
            yield sample(2, 5, **attributes)
        yield sample(1, 9)
        yield sample(2, 4)


class TestNms(OpTest):
    api = ops.nms
    kernels = ["nms"]

    def reference(
        self, boxes, iou_threshold=0.3, scores=None, category_idxs=None, categories=None, top_k=None
    ):
        rivals = overlaps(boxes) > iou_threshold
        if categories:
            rivals &= category_idxs[:, None] == category_idxs
        order = range(len(boxes)) if scores is None else np.argsort(-scores)
        return np.array(survivors(rivals, order)[:top_k], "int64")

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

    def real_size_samples(self, make):
        for (count,) in make.lengths("count=..4097"):
            yield Sample(np.round(boxes_within(make, count, 60, 3, 8)), 0.3001)

    def invalid_samples(self, make):
        yield Sample(make(3, 5)).raises(ValueError)


class TestYoloBoxHead(OpTest):
    """For each anchor: x, y, width, height, objectness and the classes. Only the sizes take no sigmoid."""

    kernels = ["yolo_box_head"]

    def api(self, x, anchors, classes):
        return _C_ops.yolo_box_head(x, anchors, classes)

    def reference(self, x, anchors, classes):
        is_size = np.isin(np.arange(x.shape[1]) % (5 + classes), (2, 3))
        return np.where(is_size[:, None, None], np.exp(x), 1 / (1 + np.exp(-x)))

    def random_sample(self, make):
        count, classes = make.choice([3, 1, 5], "anchors"), make.choice([2, 1, 80], "classes")
        make.allow(1 / (count * (5 + classes)))
        batch, height, width = (make.length(name, least=1) for name in ("batch", "height", "width"))
        x = make.values(
            "x", (batch, count * (5 + classes), height, width), ["tiny", "negative", "nan", "infinite"]
        )
        return Sample(x, list(range(10, 10 + 2 * count)), classes)
