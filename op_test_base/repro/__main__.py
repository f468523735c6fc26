"""The child process of `npu-qualify repro`. The script on disk is always the best one so far."""

from __future__ import annotations

import re
import sys
import unittest
from pathlib import Path

from op_test_base import OpTest
from op_test_base.declared.gradients import BUILDERS
from op_test_base.records.errors import SetupError
from op_test_base.repro.script import script
from op_test_base.repro.shrink import Shrinker
from op_test_base.runner.importing import Importer


def main(path: str, class_name: str, method: str, draft: Path) -> None:
    test_class = getattr(Importer().load(Path(path)), class_name, None)
    if not getattr(test_class, method, None):
        raise SetupError(f"{path} has no test {class_name}::{method}")
    name = re.fullmatch(rf"test_({'|'.join(BUILDERS)})_([a-z]+\d*)", method)
    if not (name and test_class and issubclass(test_class, OpTest) and test_class.api):
        raise SetupError("only the output, in-place and gradient tests of a declared class have reproducers")
    test, shrinker = test_class(), Shrinker(test_class, name[1], name[2])

    def save(*details: object) -> None:
        draft.write_text(script(test, *details), "utf-8")  # type: ignore[arg-type]

    finding = shrinker.first_failure(
        lambda trial: save(trial, f"{trial.description} crashes or hangs.", None)
    )
    if finding is None:
        draft.unlink(missing_ok=True)
        return
    save(finding.trial, finding.message, finding.mode)
    for smaller in shrinker.smaller(finding):
        save(smaller.trial, smaller.message, smaller.mode)


if __name__ == "__main__":
    try:
        main(sys.argv[1], sys.argv[2], sys.argv[3], Path(sys.argv[4]))
    except (SetupError, unittest.SkipTest) as error:
        print(error)
        sys.exit(2)
