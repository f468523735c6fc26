"""Capture the shipped workloads again: `python scripts/capture_workloads.py [NAME...]`."""

import subprocess
import sys

from op_test_base.capture import catalogue

for name in sys.argv[1:] or catalogue.workloads():
    script = catalogue.WORKLOADS / f"{name}.py"
    script.with_suffix(catalogue.SUFFIX).unlink(missing_ok=True)  # git has it
    command = ["capture", str(script), "--out", str(script.with_suffix(catalogue.SUFFIX))]
    subprocess.run([sys.executable, "-m", "op_test_base", *command], check=True)
