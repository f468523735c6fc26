"""Recurrent networks, and the CTC and transducer losses."""

import numpy as np
from scipy.special import expit, log_softmax

from npu_tests.families.adjust import FROM_ROUNDED_GATES_FADING
from op_test_base import OpTest, Sample, Tolerance

import paddle
import paddle.nn.functional as F


class Recurrent(OpTest):
    """The operator behind paddle.nn's SimpleRNN, GRU and LSTM, whose weights the layers keep to themselves.

    `x` is [time, batch, width]. `weights` has the input and the hidden matrix of each layer and direction,
    then their biases in the same order.
    """

    tolerance = FROM_ROUNDED_GATES_FADING
    gates = state_count = 1

    def api(self, x, states, weights, dropout_state, lengths=None, directions=1, is_test=False):
        layers, hidden = len(weights) // (4 * directions), states[0].shape[-1]
        sizes = directions == 2, x.shape[-1], hidden, layers
        out, _, last = paddle._C_ops.rnn(
            x, states, weights, lengths, dropout_state, 0.0, *sizes, self.mode, 0, is_test
        )
        return out, last

    def reference(self, x, states, weights, dropout_state, lengths=None, directions=1, is_test=False):
        lengths = np.full(x.shape[1], len(x)) if lengths is None else lengths
        matrices, biases = weights[: len(weights) // 2], weights[len(weights) // 2 :]
        last, outputs = [], []
        for cell in range(len(weights) // 4):
            state, out = [initial[cell] for initial in states], np.zeros((len(x), *states[0].shape[1:]))
            from_input = x @ matrices[2 * cell].T + biases[2 * cell]
            for time in range(len(x))[:: -1 if cell % directions else 1]:
                from_hidden = state[0] @ matrices[2 * cell + 1].T + biases[2 * cell + 1]
                running = (time < lengths)[:, None]
                stepped = self.step(from_input[time], from_hidden, *state)
                state = [np.where(running, new, old) for new, old in zip(stepped, state)]
                out[time] = np.where(running, state[0], 0)
            last.append(state)
            outputs.append(out)
            if len(outputs) == directions:
                x, outputs = np.concatenate(outputs, -1), []
        return x, [np.stack(part) for part in zip(*last)]

    def sample(self, make, shape, hidden, layers=1, directions=1, lengths=None, **attributes):
        def weight(*columns):
            return make(self.gates * hidden, *columns, low=-(hidden**-0.5), high=hidden**-0.5)

        widths = [shape[-1]] * directions + [directions * hidden] * (directions * (layers - 1))
        matrices = [weight(columns) for width in widths for columns in (width, hidden)]
        return Sample(
            make(*shape),
            [make(len(widths), shape[1], hidden, low=-1, high=1) for _ in range(self.state_count)],
            matrices + [weight() for _ in matrices],
            np.zeros(1, "uint8"),
            lengths=lengths and np.array(lengths, "int32"),
            directions=directions,
            **attributes,
        ).together()

    def samples(self, make):
        for attributes in ({}, {"layers": 2}, {"directions": 2}, {"lengths": [2, 5, 1]}):
            yield self.sample(make, (5, 3, 7), 9, **attributes)
        yield self.sample(make, (4, 3, 3), 5, layers=2, directions=2)
        yield self.sample(make, (4, 3, 3), 5, layers=2, directions=2, lengths=[3, 1, 4]).wrt()
        yield self.sample(make, (5, 3, 7), 9, layers=2, directions=2, is_test=True).wrt()
        # In dygraph Paddle's rnn_grad refuses to leave out the gradients of the weights.
        yield self.sample(make, (5, 3, 7), 9).wrt(2)
        yield self.sample(make, (5, 3, 7), 9).wrt(0, 2)
        yield self.sample(make, (7, 9, 19), 17)
        yield self.sample(make, (1, 16, 16), 16)

    def real_size_samples(self, make):
        for steps, batch, width, hidden in make.lengths(
            "steps=2..257 batch=..16385 width=..16385 hidden=2..257; steps=1..1 batch width=1 hidden=1..1"
        ):
            sample = self.sample(make, (steps, batch, width), hidden)
            sample.args[0][...] /= make.array(width**0.5)  # keeps the gates off their flat ends
            yield sample


class TestRnnTanh(Recurrent):
    kernels = ["rnn", "rnn_grad"]
    mode = "RNN_TANH"

    def step(self, from_input, from_hidden, hidden):
        return [np.tanh(from_input + from_hidden)]

    def samples(self, make):
        yield from super().samples(make)
        sample = self.sample(make, (3, 2, 5), 3)
        sample.args[0][1, 0, :2] = np.nan, np.inf
        yield sample.named("nan")


class TestRnnRelu(Recurrent):
    kernels = ["rnn", "rnn_grad"]
    mode = "RNN_RELU"

    def step(self, from_input, from_hidden, hidden):
        return [np.maximum(from_input + from_hidden, 0)]


class TestGru(Recurrent):
    kernels = ["rnn", "rnn_grad"]
    mode, gates = "GRU", 3

    def step(self, from_input, from_hidden, hidden):
        reset, update, _ = np.split(expit(from_input + from_hidden), 3, -1)
        candidate = np.tanh(np.split(from_input, 3, -1)[2] + reset * np.split(from_hidden, 3, -1)[2])
        return [update * hidden + (1 - update) * candidate]


class TestLstm(Recurrent):
    kernels = ["rnn", "rnn_grad"]
    mode, gates, state_count = "LSTM", 4, 2

    def step(self, from_input, from_hidden, hidden, cell):
        admit, keep, candidate, emit = np.split(from_input + from_hidden, 4, -1)
        cell = expit(keep) * cell + expit(admit) * np.tanh(candidate)
        return [expit(emit) * np.tanh(cell), cell]

    def samples(self, make):
        yield from super().samples(make)
        yield self.sample(make, (3, 2, 2), 2, directions=2, lengths=[1, 3]).named("backwards through padding")


def log_prefixes(log_probabilities, path):
    """[time, len(path)]: the log-probability of all alignments that are at this place of the path by then."""
    may_skip = np.concatenate([[False, False], path[2:] != path[:-2]])[: len(path)]
    table = np.full((len(log_probabilities), len(path) + 2), -np.inf)
    table[0, 2:4] = log_probabilities[0, path[:2]]
    for time in range(1, len(table)):
        stay, advance, skip = table[time - 1, 2:], table[time - 1, 1:-1], table[time - 1, :-2]
        arrived = np.logaddexp(np.logaddexp(stay, advance), np.where(may_skip, skip, -np.inf))
        table[time, 2:] = arrived + log_probabilities[time, path]
    return table[:, 2:]


def sequences(logits, labels, times, lengths, blank):
    """Each sequence's log-probabilities, and its labels with a blank around each."""
    for index, (time, length) in enumerate(zip(times, lengths)):
        path = np.full(2 * length + 1, blank)
        path[1::2] = labels[index, :length]
        yield log_softmax(logits[:time, index], -1), path


def in_logarithms(steps):
    reason = "each step rounds a log-probability that grows with the steps, and the gradient is its exp"
    return Tolerance(reason=reason, units=steps**1.5, dtypes=["float32", "float64"], gradient=True)


class TestCtcLoss(OpTest):
    kernels = ["warpctc", "warpctc_grad"]

    def api(self, *arrays, **attributes):
        return F.ctc_loss(*arrays, reduction="none", **attributes)

    def reference(self, *arrays, blank=0, norm_by_times=False):
        return np.array(
            [-np.logaddexp.reduce(log_prefixes(*pair)[-1, -2:]) for pair in sequences(*arrays, blank)]
        )

    def reference_grad(self, upstream, *arrays, blank=0, norm_by_times=False):
        gradient = np.zeros_like(arrays[0])
        for index, (scores, path) in enumerate(sequences(*arrays, blank)):
            prefixes, suffixes = (
                log_prefixes(scores, path),
                log_prefixes(scores[::-1], path[::-1])[::-1, ::-1],
            )
            visits = np.exp(prefixes + suffixes - scores[:, path] - np.logaddexp.reduce(prefixes[-1, -2:]))
            slope = np.exp(scores) - visits @ (path[:, None] == np.arange(scores.shape[1]))
            gradient[: len(scores), index] = slope * upstream[index] / (len(scores) if norm_by_times else 1)
        return gradient, None, None, None

    def sample(self, make, classes, times, lengths, blank=0, **attributes):
        labels = make.rng.choice(np.delete(np.arange(classes), blank), (len(times), max(lengths)))
        logits = make(max(times), len(times), classes)
        return Sample(
            logits, labels.astype("int32"), np.array(times), np.array(lengths), blank=blank, **attributes
        )

    def samples(self, make):
        for blank in (0, 6, 3):
            yield self.sample(make, 7, [7, 5, 6], [3, 2, 1], blank)
        # It scales the gradient and not the loss, so differences cannot confirm it.
        yield self.sample(make, 7, [7, 5, 6], [3, 2, 1], norm_by_times=True).on_kink()
        yield self.sample(make, 2, [5, 7], [3, 3]).named("repeated labels")
        yield self.sample(make, 5, [4, 1], [0, 1]).named("no labels")
        yield self.sample(make, 37, [5, 3, 4, 5, 3, 5, 4], [2, 1, 2, 1, 2, 2, 1])
        yield self.sample(make, 16, [4] * 4, [2] * 4)
        sample = self.sample(make, 5, [4, 3], [2, 1])
        sample.args[0][...] += 100
        yield sample.named("exp overflows")
        logits, *rest = self.sample(make, 4, [4, 3], [2, 1]).args
        yield Sample(np.pad(logits, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf), *rest).named(
            "masked class"
        )

    def real_size_samples(self, make):
        for batch, classes, steps in make.lengths("batch=..513 classes=3 steps=3..513"):
            yield self.sample(make, classes, [steps] * batch, [steps // 3] * batch).within(
                in_logarithms(steps)
            )

    def random_sample(self, make):
        batch, classes = make.choice([1, 2, 5]), make.choice([3, 9, 17])
        times, lengths = make.rng.integers(5, 8, batch), make.rng.integers(1, 4, batch)
        return self.sample(make, classes, times, lengths, int(make.rng.integers(classes)))

    def invalid_samples(self, make):
        logits, *rest = self.sample(make, 5, [4, 3], [2, 1]).args
        yield Sample(logits, *rest, blank=5).raises(ValueError)


class TestRnntLoss(OpTest):
    """`scores` are log-probabilities, [batch, time, labels so far, class]."""

    kernels = ["warprnnt", "warprnnt_grad"]
    modes = ["dygraph", "static"]

    def api(self, *arrays, blank):
        return F.rnnt_loss(*arrays, blank, fastemit_lambda=0.0, reduction="none")

    def reference(self, scores, labels, times, lengths, blank):
        losses = []
        for table, wanted, time, length in zip(scores, labels, times, lengths):
            reached = np.full((time + 1, length + 1), -np.inf)
            reached[0, 0] = 0
            for step, done in np.ndindex(time, length + 1):
                if done:
                    emitted = reached[step, done - 1] + table[step, done - 1, wanted[done - 1]]
                    reached[step, done] = np.logaddexp(reached[step, done], emitted)
                reached[step + 1, done] = reached[step, done] + table[step, done, blank]
            losses.append(-reached[time, length])
        return np.array(losses)

    def samples(self, make):
        for classes, times, lengths, blank in (
            (7, [5, 3, 4], [3, 2, 1], 0),
            (7, [5, 3, 4], [3, 2, 1], 6),
            (37, [5, 4], [2, 3], 0),
            (16, [4] * 4, [3] * 4, 0),
        ):
            yield self.sample(make, classes, times, lengths, blank)

    def sample(self, make, classes, times, lengths, blank):
        scores = log_softmax(make(len(times), max(times), max(lengths) + 1, classes, dtype="float64"), -1)
        labels = make.rng.choice(np.delete(np.arange(classes), blank), (len(times), max(lengths)))
        counts = (np.array(each, "int32") for each in (labels, times, lengths))
        return Sample(make.array(scores), *counts, blank=blank)

    def real_size_samples(self, make):
        for batch, classes, steps in make.lengths("batch=..257 classes=3 steps=2..257"):
            yield self.sample(make, classes, [steps] * batch, [2] * batch, 0).within(in_logarithms(steps))
