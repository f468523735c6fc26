"""In words, what a run was a run on."""

from __future__ import annotations

from op_test_base.formats.header import Header


def device_warning(header: Header) -> str | None:
    if header.device_name == "sim":
        return "This is the simulated NPU, which computes on the CPU: it says nothing about real hardware."
    if header.device_name == "cpu":
        return header.environment.notice or "The device is the CPU: only Paddle's CPU kernels were tested."
    return header.environment.notice


def setting(header: Header) -> str:
    return (
        f"{header.device} with Paddle {header.environment.paddle}, level {header.level}, seed {header.seed}"
    )


def environment_rows(header: Header) -> list[tuple[str, str]]:
    found = header.environment
    rows = {
        "Device": header.device,
        "Cards": ", ".join(map(str, found.cards)) or "none",
        "Kernels": f"{len(header.kernels)} ({sum(map(len, header.kernels.values()))} kernel and dtype pairs)",
        "Plugins": ", ".join(found.plugins) or "none found",
        "Plugin SHA-256": ", ".join(f"{digest} ({name})" for name, digest in found.plugin_libraries.items()),
        "Driver": found.driver_version,
        "Runtime": found.runtime_version,
        "Paddle": found.paddle + (f" (commit {found.paddle_commit[:12]})" if found.paddle_commit else ""),
        "Flags": " ".join(f"{name}={value}" for name, value in found.flags.items()),
        "Python": found.python,
        "NumPy": found.numpy,
        "Host": found.host,
        "Platform": found.platform,
    }
    return [(name, value) for name, value in rows.items() if value]
