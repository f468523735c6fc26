"""Text from tests and kernels, made safe to look at."""

from __future__ import annotations

import os
import re

# Control characters, line and direction overrides, lone surrogates, and what XML forbids.
_HIDDEN = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_IN_LINES = re.compile(f"[{_HIDDEN}]")
_IN_ONE_LINE = re.compile(f"[{_HIDDEN}\t\n]")
_PATH = re.compile(r"""(?<=File ")/[^"\n]+|(?<![\w./<])(?:/[^\s/"'<>():,;\[\]]+){2,}/?""")
_PACKAGE = re.compile(r".*/(?:(?:site|dist)-packages/|(?=op_test_base/|npu_tests/))")


def published(text: str, lines: bool = False) -> str:
    """For a report, which others read: of a path on this machine only the file's name is left."""
    if "/" in text:
        home = os.path.expanduser("~")
        text = _PATH.sub(_short_path, text)
        text = re.sub(rf"(?<![\w./<]){re.escape(home)}\b", "...", text) if home != "/" else text
    return visible(text, lines)


def _short_path(path: re.Match[str]) -> str:
    if package := _PACKAGE.match(path[0]):
        return path[0][package.end() :]
    name = os.path.basename(path[0])
    return f".../{name}" if "." in name and os.path.dirname(path[0]) != "/home" else "..."


def visible(text: str, lines: bool = False) -> str:
    """Spell out, as Python would, the characters that act instead of showing. `lines` keeps line breaks."""
    return (_IN_LINES if lines else _IN_ONE_LINE).sub(lambda match: ascii(match[0])[1:-1], text)
