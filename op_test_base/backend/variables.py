"""The environment variables that may change a result: Paddle's flags, and those of the card's driver."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from op_test_base.formats import globs

_OF_PADDLE = ("FLAGS_*", "CUSTOM_DEVICE_BLACK_LIST")
_OF_CUDA_KERNELS = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_*", "CUDNN_*")
# By device type, as the plugins of PaddleCustomDevice and their scripts read them.
_OF_DRIVERS = {
    "npu": ("ACL_*", "ASCEND_*", "ATB_*", "HCCL_*", "MULTI_STREAM_MEMORY_REUSE"),
    "mlu": ("PADDLE_MLU_*", "CNNL_*", "CNCL_*"),
    "sdaa": (
        "HIGH_PERFORMANCE_*",
        "HIGH_PRECISION_*",
        "SDAA_*",
        "TECO*",
        "RANDOM_ALIGN_*",
        "ENABLE_PARALLEL_TP",
    ),
    "gcu": ("PADDLE_GCU_*", "PADDLE_RUN_ASYNC", "ECCL_*", "EFRT_*", "TOPS*"),
    "intel_hpu": ("HABANA_*", "ENABLE_EXPERIMENTAL_FLAGS", "HCCL_*"),
    "metax_gpu": ("MACA_*", "MCCL_*", "MXCC_*", *_OF_CUDA_KERNELS),
    "iluvatar_gpu": ("FLAG_SKIP_FLOAT64", *_OF_CUDA_KERNELS),
    "musa": ("MUSA_*", "MCCL_*"),
}
# Among a vendor's own, these choose cards, folders, addresses or logging, and differ from host to host.
_OF_THE_HOST = re.compile(r"VISIBLE_DEVICES|DEVICE_ID|LOG|(^|_)(PATH|HOME|ROOT|DIR|ID|IP|PORT|IFNAME)($|_)")
_SECRET_NAME = re.compile(
    r"TOKEN|SECRET|PASSW|PASSPHRASE|CREDENTIAL|PRIVATE|LICEN[CS]E|COOKIE|SIGNATURE"
    r"|(^|_)(\w*KEYS?|AUTH\w*|PASS|PWD|PIN|AK|SK)($|_)",
    re.IGNORECASE,
)
_SECRET_VALUE = re.compile(
    r"://[^/\s]*@|-----BEGIN|bearer |(token|secret|passw\w*|key)="
    r"|(?=[\w+-]*\d)(?=[\w+-]*[a-z])[a-z0-9+]{24,}",
    re.IGNORECASE,
)


def recorded(device_type: str, named: Iterable[str]) -> dict[str, str]:
    """`named` are further globs. A variable that looks like a secret is left out, whatever names it."""
    wanted, usual = (*_OF_PADDLE, *named), _OF_DRIVERS.get(device_type, ())

    def counts(name: str) -> bool:
        is_usual = any(globs.matches(name, glob) for glob in usual) and not _OF_THE_HOST.search(name)
        return is_usual or any(globs.matches(name, glob) for glob in wanted)

    return {
        name: value
        for name, value in sorted(os.environ.items())
        if value and counts(name) and not (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))
    }
