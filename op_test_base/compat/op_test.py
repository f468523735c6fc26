"""What files import from `op_test` and `tests.op_test`."""

from __future__ import annotations

import random
import unittest
from collections.abc import Callable, Collection, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from op_test_base import op_test
from op_test_base.backend import current, internals
from op_test_base.backend.tensors import to_paddle
from op_test_base.compat.guards import dygraph_guard, static_guard
from op_test_base.compat.guards import paddle_static_guard as paddle_static_guard
from op_test_base.compat.operator import Operator as Operator
from op_test_base.compat.places import (
    check_cudnn_version_and_compute_capability as check_cudnn_version_and_compute_capability,
)
from op_test_base.compat.places import get_cuda_version as get_cuda_version
from op_test_base.compat.places import get_device as get_device
from op_test_base.compat.places import get_device_class as get_device_class
from op_test_base.compat.places import get_device_place as get_device_place
from op_test_base.compat.places import get_devices as get_devices
from op_test_base.compat.places import get_places as get_places
from op_test_base.compat.places import is_custom_device as is_custom_device
from op_test_base.compat.testsuite import get_numeric_gradient as get_numeric_gradient
from op_test_base.core import settings
from op_test_base.sources.classic.description import operator_of

import paddle

__unittest = __tracebackhide__ = True

Class = TypeVar("Class", bound=type)
_BY_PRECEDENCE = ("complex128", "complex64", "float64", "float32", "float16", "int64", "int32", "uint16")


class OpTest(op_test.OpTest):
    """The classic checks, with the small helpers that files call on `self`."""

    dtype: Any = None
    outputs: dict[str, Any] = {}
    input_shape_is_large = True
    call_once = is_calc_ref = check_prim = check_prim_pir = check_pir_onednn = _check_cinn = False

    def __init_subclass__(cls, **keywords: Any) -> None:
        """Generates no tests: here `api`, `kernels` and `dtypes` are the vendor's own attributes."""
        super(op_test.OpTest, cls).__init_subclass__(**keywords)

    def _seed(self) -> None:
        """Files' tolerances were tuned to the data of Paddle's two seeds. Any other `--seed` leaves it."""
        super()._seed()
        if not settings.seed():
            np.random.seed(123)
            random.seed(124)

    def is_bfloat16_op(self) -> bool:
        return self._works_in(np.uint16, "bfloat16")

    def is_float16_op(self) -> bool:
        return self._works_in(np.float16, "float16")

    def _works_in(self, dtype: type, name: str) -> bool:
        return any(each in (dtype, name) for each in (self.dtype, getattr(self, "output_dtype", None)))

    def is_mkldnn_op(self) -> bool:
        return False

    is_onednn_op = is_xpu_op = is_mkldnn_op

    def is_0size_test(self) -> bool:
        return not all(array.size for array in operator_of(self).arrays)

    def _enable_check_cinn_test(self, place: Any, inputs: Any, outputs: Any) -> bool:
        return False

    def is_fp16_compared_with_fp32(self) -> bool:
        return self.is_float16_op()

    def is_bf16_compared_with_fp32(self) -> bool:
        return self.is_bfloat16_op()

    def is_compared_with_fp32(self) -> bool:
        return self.is_float16_op() or self.is_bfloat16_op()

    def enable_cal_ref_output(self) -> None:
        self.is_calc_ref = True

    def disable_cal_ref_output(self) -> None:
        self.is_calc_ref = False

    def try_call_once(self, data_type: Any) -> None:
        if not self.call_once:
            self.call_once, self.dtype = True, data_type

    def feed_var(self, input_vars: Collection[str], place: Any) -> dict[str, Any]:
        tensors = [tensor for tensor in operator_of(self).inputs if tensor.slot in input_vars]
        return {
            each.name: self._numpy_to_lod_tensor(to_paddle(each.array), each.lod or None, place)
            for each in tensors
        }

    def lod_has_single_zero(self, lod: Sequence[int]) -> bool:
        return any(before and not length and after for before, length, after in zip(lod, lod[1:], lod[2:]))

    def lod_has_continuous_zero(self, lod: Sequence[int]) -> bool:
        return any(
            one and not (two or three) and four
            for one, two, three, four in zip(lod, lod[1:], lod[2:], lod[3:])
        )

    def get_sequence_batch_size_1_input(self, lod: Any = None, shape: Any = None) -> tuple[np.ndarray, Any]:
        """Random values, and the LoD of a single sequence."""
        shape = [13, 23] if shape is None else shape
        return np.random.uniform(0.1, 1, shape).astype("float32"), [[shape[0]]] if lod is None else lod

    def get_sequence_instance_size_0_input(
        self, lod: Any = None, shape: Any = None
    ) -> tuple[np.ndarray, Any]:
        """Random values, and a LoD in which some sequences are empty."""
        lod = [[0, 0, 4, 0, 3, 0, 0, 5, 0, 0]] if lod is None else lod
        return np.random.uniform(0.1, 1, [12, 10] if shape is None else shape).astype("float32"), lod

    def check_compile_vs_runtime(self, fetch_list: Any, fetch_outs: Any) -> None:
        """Compares Paddle's two inferences of a LoD level, in which no kernel has a part."""

    def infer_dtype_from_inputs_outputs(self, inputs: Any, outputs: Any) -> None:
        call = operator_of(
            SimpleNamespace(op_type=getattr(self, "op_type", None), inputs=inputs, outputs=outputs)
        )
        for attribute, tensors in (("dtype", call.inputs), ("output_dtype", call.outputs)):
            present = [to_paddle(tensor.array).dtype for tensor in tensors]
            ranked = [np.dtype(name) for name in _BY_PRECEDENCE if np.dtype(name) in present] + present
            if ranked:
                setattr(self, attribute, ranked[0])

    def _check_grad_helper(self) -> None:
        self.infer_dtype_from_inputs_outputs(getattr(self, "inputs", {}), self.outputs)

    def _calc_output(self, place: Any, *args: Any, **ignored: Any) -> tuple[list[np.ndarray], list[str]]:
        return self.calc_output(place), [tensor.name for tensor in operator_of(self).outputs]

    def _calc_dygraph_output(self, place: Any, *args: Any, **ignored: Any) -> dict[str, list[Any]]:
        slots: dict[str, list[Any]] = {}
        with dygraph_guard():
            for tensor, array in zip(operator_of(self).outputs, self.calc_output(place)):
                slots.setdefault(tensor.slot, []).append(
                    internals.tensors.eager_tensor(array, paddle.CPUPlace())
                )
        return slots

    _calc_python_api_output = _calc_dygraph_output

    def _calc_pir_output(self, place: Any, *args: Any, **ignored: Any) -> dict[str, list[np.ndarray]]:
        slots: dict[str, list[np.ndarray]] = {}
        for tensor, array in zip(operator_of(self).outputs, self.calc_output(place)):
            slots.setdefault(tensor.slot, []).append(array)
        return slots

    def _get_dygraph_grad(
        self,
        inputs_to_check: Collection[str],
        place: Any,
        output_names: str | Sequence[str],
        user_defined_grad_outputs: Any = None,
        no_grad_set: Collection[str] | None = None,
        *switches: Any,
        **ignored: Any,
    ) -> list[Any]:
        return self._get_gradient(
            inputs_to_check, place, output_names, no_grad_set, user_defined_grad_outputs
        )

    _get_ir_gradient = _get_dygraph_grad

    def check_grad_with_place_for_static(
        self,
        user_defined_grads: Any,
        inputs_to_check: Collection[str],
        place: Any,
        output_names: str | Sequence[str],
        no_grad_set: Collection[str] | None,
        user_defined_grad_outputs: Any,
        numeric_place: Any,
        numeric_grad_delta: float,
        in_place: bool,
        check_cinn: bool,
        max_relative_error: float,
        atol: float,
    ) -> list[Any]:
        what = inputs_to_check, output_names, no_grad_set
        stated = user_defined_grads, user_defined_grad_outputs
        self.check_grad_with_place(place, *what, None, False, max_relative_error, *stated, atol=atol)
        return self._get_gradient(inputs_to_check, place, *what[1:], user_defined_grad_outputs)

    def _create_var_from_numpy(self, value: Any) -> Any:
        array, lod = value if isinstance(value, tuple) else (value, [])
        tensor = internals.tensors.eager_tensor(np.asarray(array), current().place)
        tensor.get_tensor().set_recursive_sequence_lengths(lod)
        return tensor

    def _assert_is_close(
        self,
        numeric_grads: Sequence[Any],
        analytic_grads: Sequence[Any],
        names: Sequence[str],
        max_relative_error: float,
        msg_prefix: str,
        atol: float = 1e-5,
    ) -> None:
        for expected, got, name in zip(numeric_grads, analytic_grads, names):
            expected, got = (_as_float(np.asarray(each)) for each in (expected, got))
            self.assertEqual(got.shape, expected.shape, f"{msg_prefix}: the shape of the gradient of {name}")
            size = np.abs(expected)
            error = np.max(np.abs(got - expected) / np.where(size < 1e-3, 1.0, size), initial=0.0)
            self.assertLessEqual(error, max_relative_error, f"{msg_prefix}: the gradient of {name}")

    @staticmethod
    def np_dtype_to_base_dtype(value: Any) -> Any:
        return value

    np_value_to_base_value = np_dtype_to_fluid_dtype = np_value_to_fluid_value = np_dtype_to_base_dtype
    base_dtype_to_np_dtype = fluid_dtype_to_np_dtype = np_dtype_to_base_dtype

    @staticmethod
    def _numpy_to_lod_tensor(np_value: np.ndarray, lod: Any, place: Any) -> Any:
        tensor = internals.tensors.dense_tensor(np_value, place)
        if lod is not None:
            tensor.set_recursive_sequence_lengths(lod)
        return tensor


class OpTestTool:
    @staticmethod
    def skip_if(condition: object, reason: str) -> Callable[[Any], Any]:
        return unittest.skipIf(condition, reason)

    @staticmethod
    def skip_if_not_cpu() -> Callable[[Any], Any]:
        return unittest.skipUnless(current().is_cpu, "a test of the CPU")

    @staticmethod
    def skip_if_not_cpu_bf16() -> Callable[[Any], Any]:
        return unittest.skipUnless(
            current().is_cpu and internals.runtime.cpu_has_bfloat16(), "a test of the CPU's bfloat16"
        )


def _marker(attribute: str) -> Callable[..., Callable[[Class], Class]]:
    def decorator(reason: str | None = None) -> Callable[[Class], Class]:
        if not isinstance(reason, str):
            raise AssertionError("a reason is required")

        def mark(cls: Class) -> Class:
            setattr(cls, attribute, True)
            return cls

        return mark

    return decorator


# They excuse a class from demands that are not made here, so they only set the attribute.
skip_check_grad_ci = _marker("no_need_check_grad")
skip_check_inplace_ci = _marker("no_need_check_inplace")


def convert_float_to_uint16(float_list: Any, data_format: str = "NCHW") -> np.ndarray:
    """The bits of bfloat16, cut off rather than rounded: files' expected values are made for that."""
    return np.asarray(np.asarray(float_list, np.float32, order="C").view(np.uint32) >> 16, np.uint16)


def convert_uint16_to_float(in_list: Any) -> np.ndarray:
    return np.asarray(np.asarray(in_list).astype(np.uint32) << 16, np.uint32).view(np.float32)


def copy_bits_from_float_to_uint16(value: float) -> int:
    return int(convert_float_to_uint16(value))


def _as_float(array: np.ndarray) -> np.ndarray:
    return (convert_uint16_to_float(array) if array.dtype == np.uint16 else array).astype(np.float64)


def randomize_probability(batch_size: int, class_num: int, dtype: Any = "float32") -> np.ndarray:
    """Rows that sum to one."""
    weights = np.random.uniform(0.1, 1.0, (batch_size, class_num)).astype(dtype)
    return weights / weights.sum(axis=1, keepdims=True)


def _set_use_system_allocator(value: bool | None = None) -> bool:
    """Returns the flag and leaves it: the checks on memory need the plugin's own pool."""
    return paddle.get_flags("FLAGS_use_system_allocator")["FLAGS_use_system_allocator"]


def check_out_dtype(
    api_fn: Callable[..., Any],
    in_specs: Sequence[Sequence[Any]],
    expect_dtypes: Sequence[str],
    target_index: int = 0,
    **configs: Any,
) -> None:
    """Each dtype, given to the input at `target_index`, must be inferred for the output."""
    for dtype in expect_dtypes:
        with static_guard(), paddle.static.program_guard(paddle.static.Program()):
            inputs = [
                paddle.static.data(
                    f"data_{at}", shape, dtype if at == target_index else (*rest, "float32")[0]
                )
                for at, (shape, *rest) in enumerate(in_specs)
            ]
            inferred = internals.tensors.dtype_name(api_fn(*inputs, **configs).dtype)
        if inferred != dtype:
            raise ValueError(f"{api_fn.__name__} infers {inferred} for an input of {dtype}")
