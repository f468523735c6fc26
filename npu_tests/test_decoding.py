"""Decoding sequences of tags and tokens, and scoring what was decoded."""

import itertools

import numpy as np

from npu_tests.families.scope import Array, InScope, Operator, Sequences, operator_test
from op_test_base import OpTest, Sample, Unspecified
from op_test_base.dtypes import HALVES, INTEGERS

import paddle
from paddle import _C_ops


def best_score(emissions, transitions, first=0, last=0):
    scores = emissions[0] + first
    for emission in emissions[1:]:
        scores = (scores[:, None] + transitions).max(0) + emission
    return (scores + last).max()


def assert_best(paths, emissions, transitions, lengths, first=0, last=0):
    """Of paths whose scores are within the rounding of float32, any will do. Zeros follow each."""
    for index, (path, table, length) in enumerate(zip(paths, emissions, lengths)):
        assert ((path >= 0) & (path < len(transitions))).all() and not path[length:].any(), (
            f"path {index} is malformed"
        )
        tags = path[:length]
        ends = (
            np.broadcast_to(first, len(transitions))[tags[0]]
            + np.broadcast_to(last, len(transitions))[tags[-1]]
        )
        score = ends + table[np.arange(length), tags].sum() + transitions[tags[:-1], tags[1:]].sum()
        assert score >= best_score(table[:length], transitions, first, last) - 1e-4, (
            f"path {index} is not the best"
        )


def padded(rows, width, fill=0):
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows])


class Tagging(OpTest):
    modes = ["dygraph", "static"]
    extra_rows = 0  # of the transitions

    def samples(self, make):
        for lengths, tags in (([5, 2, 4], 7), ([3, 5, 1], 7), ([33] * 3 + [7] * 30, 3), ([16] * 4, 4)):
            yield Sample(
                make(len(lengths), max(lengths), tags), make(tags + self.extra_rows, tags), np.array(lengths)
            )

    def real_size_samples(self, make):
        for batch, steps, tags in make.lengths("batch=..4097 steps=2..4097 tags=3..513"):
            # In 64ths, whose sums float32 holds exactly: the best path is then the best in any order.
            scores = [
                np.round(make(*shape) * 64) / 64
                for shape in ((batch, steps, tags), (tags + self.extra_rows, tags))
            ]
            yield Sample(*map(make.array, scores), np.full(batch, steps))


class TestViterbiDecode(Tagging):
    kernels = ["viterbi_decode"]

    def api(self, emissions, transitions, lengths):
        return paddle.text.viterbi_decode(emissions, transitions, lengths, False)

    def reference(self, emissions, transitions, lengths):
        scores = [best_score(table[:length], transitions) for table, length in zip(emissions, lengths)]
        return np.array(scores), Unspecified(emissions.shape[:2], "int64")

    def verify(self, outputs, emissions, transitions, lengths):
        assert_best(outputs[1], emissions, transitions, lengths)


class TestCrfDecoding(Tagging):
    """The first two rows of the transitions score the first and the last tag."""

    kernels, extra_rows = ["crf_decoding"], 2

    def api(self, emissions, transitions, lengths):
        return _C_ops.crf_decoding(emissions, transitions, None, lengths)

    def reference(self, emissions, transitions, lengths):
        return Unspecified(emissions.shape[:2], "int64")

    def verify(self, outputs, emissions, transitions, lengths):
        assert_best(outputs[0], emissions, transitions[2:], lengths, *transitions[:2])


def beams_of(sources, beams):
    """The offsets of each source's beams, and of each beam's one row."""
    return [list(range(0, sources * beams + 1, beams)), list(range(sources * beams + 1))]


class TestBeamSearch(InScope):
    @operator_test("beam_search", ["int64"])  # the ids select the kernel; the scores are always float32
    def test_step(self, make):
        """Of each source's beams and their candidates the best go on, in the order of their parents."""
        for sources, beams, width in ((3, 2, 5), (2, 3, 5), (4, 9, 33), (4, 4, 16)):
            rows, lod = sources * beams, beams_of(sources, beams)
            ids, scores = (
                make.indices(99, rows, width) + 1,
                make.distinct(rows, width).astype("float32"),
            )  # id 0 would end a beam
            best = (
                np.argsort(-scores.astype(float).reshape(sources, -1))[:, :beams]
                + np.arange(sources)[:, None] * beams * width
            )
            best = best.ravel()[np.argsort(best.ravel() // width, kind="stable")]
            inputs = {"pre_ids": ids[:, :1], "pre_scores": scores[:, :1], "ids": ids, "scores": scores}
            inputs = {slot: Sequences(array, lod) for slot, array in inputs.items()}
            outputs = {
                "selected_ids": ids.ravel()[best, None],
                "selected_scores": scores.ravel()[best, None],
                "parent_idx": (best // width).astype("int32"),
            }
            yield Operator("beam_search", inputs, outputs, level=0, beam_size=beams, end_id=0)

    @operator_test("beam_search_decode")
    def test_decode(self, make):
        """With one beam for each source, a sentence is its ids step by step."""
        for sources, steps in ((3, 5), (33, 35), (16, 16)):
            ids, scores, lod = (
                make.indices(99, steps, sources, 1) + 1,
                make(steps, sources, 1),
                beams_of(sources, 1),
            )
            inputs = {
                slot: Array([Sequences(step, lod) for step in values])
                for slot, values in (("Ids", ids), ("Scores", scores))
            }
            yield Operator(
                "beam_search_decode",
                inputs,
                {"SentenceIds": ids.T.ravel(), "SentenceScores": scores.T.ravel()},
                beam_size=1,
                end_id=0,
            )


class TestCtcAlign(OpTest):
    """Drops repeats and blanks."""

    kernels = ["ctc_align"]
    modes = ["dygraph", "static"]

    def api(self, tokens, lengths, blank=0, merge=True, fill=0):
        return _C_ops.ctc_align(tokens, lengths, blank, merge, fill)

    def reference(self, tokens, lengths, blank=0, merge=True, fill=0):
        rows = [row[:length] for row, (length,) in zip(tokens, lengths)]
        rows = [[token for token, _ in itertools.groupby(row)] for row in rows] if merge else rows
        rows = [[token for token in row if token != blank] for row in rows]
        return padded(rows, tokens.shape[1], fill).astype(tokens.dtype), np.array(
            [[len(row)] for row in rows], tokens.dtype
        )

    def samples(self, make):
        for shape, attributes in (
            ((3, 17), {}),
            ((3, 17), {"blank": 2, "fill": -1}),
            ((3, 17), {"merge": False}),
            ((5, 257), {}),
            ((16, 16), {}),
        ):
            yield Sample(make(*shape, low=0, high=3), make(shape[0], 1, low=1, high=shape[1]), **attributes)

    def real_size_samples(self, make):
        for rows, steps in make.lengths("rows=..16385 steps"):
            yield Sample(make(rows, steps, low=0, high=3), make.array(np.full((rows, 1), steps)))


class Scoring(OpTest):
    """Paddle runs the kernel for float32, whatever the inputs."""

    except_dtypes = {"all": (*HALVES, *INTEGERS)}
    modes = ["dygraph", "static"]


class TestEditDistance(Scoring):
    kernels = ["edit_distance"]

    def api(self, guesses, truths, guess_lengths, truth_lengths, normalized):
        return _C_ops.edit_distance(guesses, truths, guess_lengths, truth_lengths, normalized)

    def reference(self, guesses, truths, guess_lengths, truth_lengths, normalized):
        distances = []
        for guess, truth, guess_length, length in zip(guesses, truths, guess_lengths, truth_lengths):
            steps = row = np.arange(length + 1)
            for token in guess[:guess_length]:
                row = np.append(row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + (truth[:length] != token)))
                row = np.minimum.accumulate(row - steps) + steps
            distances.append([row[-1] / (length if normalized else 1)])
        return np.array([len(guesses)]), np.array(distances)

    def samples(self, make):
        for rows, width, normalized in ((5, 7, False), (5, 7, True), (33, 35, False), (16, 16, False)):
            yield Sample(*make.indices(3, 2, rows, width), *make.indices(width, 2, rows) + 1, normalized)

    def real_size_samples(self, make):
        for rows, width in make.lengths("rows=..4097 width=..1025"):
            yield Sample(*make.indices(3, 2, rows, width), *np.full((2, rows), width), False)


class TestChunkEval(Scoring):
    """Tag 2k begins a chunk of type k, 2k + 1 continues one, and the last tag is outside any."""

    kernels = ["chunk_eval"]

    def api(self, guesses, truths, lengths, types):
        return _C_ops.chunk_eval(guesses, truths, lengths, types, "IOB", [])

    def chunks(self, tags, lengths, types):
        found = set()
        for index, (row, length) in enumerate(zip(tags, lengths)):
            kinds = row[:length] // 2
            starts = [0, *np.flatnonzero((row[1:length] % 2 == 0) | (kinds[1:] != kinds[:-1])) + 1, length]
            found |= {
                (index, start, end, kinds[start])
                for start, end in itertools.pairwise(starts)
                if kinds[start] < types
            }
        return found

    def reference(self, guesses, truths, lengths, types):
        guessed, true = (self.chunks(tags, lengths, types) for tags in (guesses, truths))
        counts = np.array([[len(guessed)], [len(true)], [len(guessed & true)]])
        return *counts[2] / counts[:2], 2 * counts[2] / counts[:2].sum(), *counts

    def samples(self, make):
        for rows, width, types in ((5, 17, 2), (5, 17, 3), (33, 35, 2), (16, 16, 1)):
            truths, others = make.indices(2 * types + 1, 2, rows, width)
            yield Sample(
                np.where(make.rng.random(truths.shape) < 0.8, truths, others),
                truths,
                make.indices(9, rows) + 8,
                types,
            )

    def real_size_samples(self, make):
        for rows, width in make.lengths("rows=..4097 width=33"):
            truths = make.indices(5, rows, width)
            yield Sample(
                np.where(make.rng.random(truths.shape) < 0.8, truths, 0), truths, np.full(rows, width), 2
            )


class TestAuc(OpTest):
    """Counts positive and negative rows in bins of their score, on top of the counts so far."""

    kernels = ["auc"]
    modes, updates = ["dygraph"], [2, 3]
    axes = "n. n. - -"

    def api(self, scores, labels, positives, negatives):
        return _C_ops.auc(
            scores,
            labels,
            positives.contiguous(),
            negatives.contiguous(),
            None,
            "ROC",
            positives.shape[1] - 1,
            0,
        )

    def reference(self, scores, labels, positives, negatives):
        positives, negatives = positives[0], negatives[0]
        bins = (scores[:, 1] * (len(positives) - 1)).astype(int)
        positives = positives + np.bincount(bins[labels[:, 0] == 1], minlength=len(positives))
        negatives = negatives + np.bincount(bins[labels[:, 0] == 0], minlength=len(negatives))
        area = (negatives * (positives.sum() - np.cumsum(positives) + positives / 2)).sum()
        return area / positives.sum() / negatives.sum(), positives[None], negatives[None]

    def samples(self, make):
        for rows in (17, 1031, 256):
            scores = make.array((make.indices(8, rows, 2) + 0.5) / 8)
            yield Sample(scores, make.indices(2, rows, 1), *make.indices(3, 2, 1, 9) + 1).returns("float64")
