"""Text from tests and kernels, made safe to look at."""

from __future__ import annotations

import re

# Control characters, line and direction overrides, lone surrogates, and what XML forbids.
_HIDDEN = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"
_IN_LINES = re.compile(f"[{_HIDDEN}]")
_IN_ONE_LINE = re.compile(f"[{_HIDDEN}\t\n]")


def visible(text: str, lines: bool = False) -> str:
    """Spell out, as Python would, the characters that act instead of showing. `lines` keeps line breaks."""
    return (_IN_LINES if lines else _IN_ONE_LINE).sub(lambda match: ascii(match[0])[1:-1], text)
