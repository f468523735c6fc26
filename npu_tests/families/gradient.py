"""Gradients taken inside `api`, so that a gradient kernel is judged as an operator of its own."""

import numpy as np

from npu_tests.families.kinds import is_complex
from op_test_base import Sample

import paddle


def gradients(outputs, inputs, upstreams, create_graph=False):
    """In either mode."""
    if paddle.in_dynamic_mode():
        return paddle.grad(outputs, inputs, upstreams, create_graph=create_graph)
    return paddle.autograd.ir_backward.grad(outputs, inputs, upstreams)


class WithRealUpstream:
    """Put this before an operator's test to judge its first gradient under a real and finite upstream.

    It is for kernels that Paddle's CPU gets wrong under any other, where the usual test is skipped.
    """

    modes = ["dygraph", "static"]
    inplace_api = invalid_samples = None

    def api(self, upstream, x, *args, **kwargs):
        x.stop_gradient = False
        return gradients([type(self).forward(x, *args, **kwargs)], [x], [upstream])

    def reference(self, upstream, *args, **kwargs):
        gradient = self.reference_grad(upstream, *args, **kwargs)
        return gradient[0] if isinstance(gradient, list | tuple) else gradient

    def samples(self, make):
        return self.with_upstream(make, super().samples(make))

    def random_sample(self, make):
        make.gradient = True
        return self.given_upstream(make, super().random_sample(make))

    def with_upstream(self, make, samples):
        make.gradient = True
        for sample in samples:
            arrays = [array for array in sample.args if isinstance(array, np.ndarray)]
            if sample.differentiable != () and all(np.isfinite(array).all() for array in arrays):
                yield self.given_upstream(make, sample)

    def given_upstream(self, make, sample):
        result = super().reference
        upstream = make(*np.shape(result(*sample.args, **sample.kwargs)))
        upstream = make.array(upstream.real) if is_complex(make) else upstream
        return Sample(upstream, *sample.args, **sample.kwargs).named(sample.label)
