"""Install npu-qualify into this interpreter's environment, and add only the packages that it lacks.

A vendor's toolkit may need the NumPy that is there, and its Paddle may have another distribution's name.
"""

from __future__ import annotations

import argparse
import importlib.util
import re
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

NAME = "npu-qualify"
PACKAGES = ("op_test_base", "npu_tests")
CHECKOUT = Path(__file__).resolve().parents[1]


def normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def pip(*arguments: str | Path) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments]).returncode:
        sys.exit(f"{NAME} was not installed, and no package was changed.")


def requirements(wheel: Path) -> dict[str, str]:
    (folder,) = (each for each in zipfile.Path(wheel).iterdir() if each.name.endswith(".dist-info"))
    needed = [line for line in metadata.PathDistribution(folder).requires or () if "extra ==" not in line]  # type: ignore[arg-type]
    return {normalised(re.split(r"[^\w.-]", line)[0]): line for line in needed}


def is_importable(distribution: str) -> bool:
    return bool(
        importlib.util.find_spec({"paddlepaddle": "paddle"}.get(distribution, distribution.replace("-", "_")))
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if tuple(sys.version_info) < (3, 10):
        sys.exit(f"{NAME} needs Python 3.10 or later; name another interpreter in PYTHON.")
    owners = metadata.packages_distributions()
    for package in PACKAGES:
        for owner in set(map(normalised, owners.get(package, ()))) - {NAME}:
            sys.exit(f"{NAME} was not installed: it would overwrite the package {package} of {owner}.")
    # In reverse, so that the one which Python imports counts.
    present = {normalised(each.name): each.version for each in [*metadata.distributions()][::-1] if each.name}
    with tempfile.TemporaryDirectory() as scratch:
        pip("wheel", "--quiet", "--no-deps", "--wheel-dir", scratch, CHECKOUT)
        (wheel,) = Path(scratch).glob("*.whl")
        pins = Path(scratch, "constraints.txt")
        pins.write_text("".join(f"{name}==={version}\n" for name, version in present.items() if name != NAME))
        absent = [
            line for name, line in requirements(wheel).items() if not (name in present or is_importable(name))
        ]
        if absent:
            pip("install", "--quiet", "--no-warn-conflicts", "--constraint", pins, *absent)
        pip("install", "--quiet", "--no-deps", "--force-reinstall", wheel)
    print(f"Installed {NAME} into {sys.prefix}. Added: {', '.join(absent) or 'nothing else'}.")


if __name__ == "__main__":
    main()
