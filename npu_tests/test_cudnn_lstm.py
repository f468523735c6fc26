"""The older operator of an LSTM, which Paddle has only for cards. Its arguments are those of `rnn`."""

import numpy as np
from scipy.special import expit

from npu_tests import test_sequence
from op_test_base import OpTest, Sample

from paddle import _C_ops


def through_time(x, first, weights, running):
    """One layer in one direction. Returns its outputs, and the function that takes gradients back."""
    (hidden, cell), (from_x, from_hidden, *biases), steps, out = first, weights, [], []
    for row, runs in zip(x, running):
        admit, keep, candidate, emit = np.split(row @ from_x.T + hidden @ from_hidden.T + sum(biases), 4, -1)
        gates = expit(admit), expit(keep), np.tanh(candidate), expit(emit)
        new = gates[1] * cell + gates[0] * gates[2]
        steps.append((row, runs, hidden, cell, np.tanh(new), *gates))
        hidden, cell = np.where(runs, gates[3] * np.tanh(new), hidden), np.where(runs, new, cell)
        out.append(hidden * runs)

    def backward(upstream, of_hidden, of_cell):
        of_x, of_weights = [], [np.zeros_like(weight) for weight in weights]
        for slope, (row, runs, hidden, cell, shown, admit, keep, candidate, emit) in zip(
            upstream[::-1], steps[::-1]
        ):
            outer = runs * (of_hidden + slope)
            inner = runs * of_cell + outer * emit * (1 - shown**2)
            of_gates = np.hstack(
                [
                    inner * candidate * admit * (1 - admit),
                    inner * cell * keep * (1 - keep),
                    inner * admit * (1 - candidate**2),
                    outer * shown * emit * (1 - emit),
                ]
            )
            for total, term in zip(
                of_weights, (of_gates.T @ row, of_gates.T @ hidden, *[of_gates.sum(0)] * 2)
            ):
                total += term
            of_x.append(of_gates @ from_x)
            of_hidden = np.where(runs, of_gates @ from_hidden, of_hidden)
            of_cell = np.where(runs, inner * keep, of_cell)
        return np.array(of_x[::-1]), (of_hidden, of_cell), of_weights

    return np.array(out), backward


class TestCudnnLstm(OpTest):
    kernels, modes = ["cudnn_lstm", "cudnn_lstm_grad"], ["dygraph"]
    tolerance = test_sequence.TestLstm.tolerance

    def api(self, x, states, weights, lengths, directions, is_test):
        sizes = directions == 2, states[0].shape[-1], len(weights) // (4 * directions)
        return _C_ops.cudnn_lstm(x, *states, None, weights, lengths, 0.0, *sizes, is_test, 0)[:3]

    def reference(self, x, states, weights, lengths, directions, is_test):
        return test_sequence.TestLstm().reference(x, states, weights, None, lengths, directions)

    def reference_grad(self, upstream, x, states, weights, lengths, directions, is_test):
        running = (
            np.arange(len(x))[:, None] < (np.full(x.shape[1], len(x)) if lengths is None else lengths)
        )[..., None]
        count = len(weights) // 4
        places = [
            [2 * cell, 2 * cell + 1, 2 * (count + cell), 2 * (count + cell) + 1] for cell in range(count)
        ]
        ways = [slice(None, None, -1 if cell % directions else 1) for cell in range(count)]
        layers, backwards = np.arange(count).reshape(-1, directions), []
        for cells in layers:
            outputs = []
            for cell in cells:
                way, own = ways[cell], [weights[at] for at in places[cell]]
                out, backward = through_time(x[way], [state[cell] for state in states], own, running[way])
                outputs.append(out[way])
                backwards.append(backward)
            x = np.concatenate(outputs, -1)
        of_x, *of_last = upstream
        of_states, of_weights = np.zeros((2, *states[0].shape)), {}
        for cells in layers[::-1]:
            slopes, of_x = np.split(of_x, directions, -1), 0
            for cell, slope in zip(cells, slopes):
                term, of_states[:, cell], own = backwards[cell](
                    slope[ways[cell]], *(each[cell] for each in of_last)
                )
                of_x = of_x + term[ways[cell]]
                of_weights.update(zip(places[cell], own))
        return (
            of_x,
            *of_states,
            *(of_weights[at] for at in range(len(weights))),
            *[None] * (lengths is not None),
        )

    def random_sample(self, make):
        layers, directions = make.choice([1, 2], "layers"), make.choice([1, 2], "directions")
        make.allow(1 / (16 * layers * directions))
        steps, batch = make.length("steps", 4, least=1, most=65), make.length("batch", 3, least=1, most=16385)
        width, hidden = (
            make.length("width", 7, least=1, most=1025),
            make.length("hidden", 5, least=1, most=65),
        )
        x, states, weights, _ = (
            test_sequence.TestLstm().sample(make, (steps, batch, width), hidden, layers, directions).args
        )
        # Paddle's CPU, which the simulator follows, is wrong backwards through padding.
        is_padded = not (make.gradient and directions == 2) and make.flag("padded")
        lengths = np.append(1 + make.indices(steps, batch - 1), steps).astype("int32") if is_padded else None
        is_test = not make.gradient and make.flag("is_test")
        return Sample(make.array(x / width**0.5), states, weights, lengths, directions, is_test).together()
