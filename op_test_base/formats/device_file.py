"""The device file: what a vendor promises, what its plugin does not do, and where it is less accurate."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from op_test_base.core import settings
from op_test_base.core.condition import MOST_CHARACTERS, Condition
from op_test_base.core.errors import SetupError, did_you_mean
from op_test_base.core.vocabulary import DTYPES, Trait
from op_test_base.formats import files, globs

Entry = TypeVar("Entry")

FORMAT = 1
_MOST_LINES_OF_A_LIMIT, _MOST_COLUMNS = 50, 1000  # that are searched for a clause


@dataclass(frozen=True)
class _Scoped:
    """Kernels are globs; no dtypes means all."""

    kernels: tuple[str, ...]
    dtypes: tuple[str, ...]
    reason: str

    def covers(self, kernels: Iterable[str], dtype: str | None) -> bool:
        named = any(globs.matches(kernel, glob) for kernel in kernels for glob in self.kernels)
        return named and (not self.dtypes or dtype in self.dtypes)

    def _stating(self, effect: str) -> str:
        kernels = "every kernel" if "*" in self.kernels else ", ".join(self.kernels)
        dtypes = f" in {', '.join(self.dtypes)}" if self.dtypes else ""
        return f"{kernels}{dtypes}: {effect} ({self.reason})"


@dataclass(frozen=True)
class Limit(_Scoped):
    """Calls that the plugin does not take: those with any of these traits, for which the condition holds."""

    traits: tuple[str, ...] = ()
    when: Condition = Condition()
    lines: tuple[int, ...] = field(default=(), compare=False)  # of the condition's clauses

    def fits_traits(self, traits: Collection[str]) -> bool:
        return (not self.traits or any(each in traits for each in self.traits)) and self.when.fits_traits(
            traits
        )

    def __str__(self) -> str:
        traits = f" on {' or '.join(self.traits)}" if self.traits else ""
        return self._stating(f"not{traits}" + (f" when {self.when}" if self.when.clauses else ""))


@dataclass(frozen=True)
class Relaxation(_Scoped):
    """A stated way in which some kernels are less accurate."""

    mantissa_bits: int | None = None  # operands are rounded to this many bits: 10 is TF32
    units: float | None = None  # the error allowed, in tolerance units
    flush_denormals: bool = False

    def __str__(self) -> str:
        effects = [
            f"{self.mantissa_bits} mantissa bits" if self.mantissa_bits is not None else "",
            f"{self.units:g} tolerance units" if self.units is not None else "",
            "denormals flushed to zero" if self.flush_denormals else "",
        ]
        return self._stating(", ".join(filter(None, effects)))


@dataclass(frozen=True)
class DeviceFile:
    promised: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # glob: dtypes, none for all
    relax: tuple[Relaxation, ...] = ()
    limits: tuple[Limit, ...] = ()
    peaks: Mapping[str, float] = field(default_factory=dict)  # bytes, or operations in a dtype, per second
    path: str = field(default="", compare=False)
    variables: tuple[str, ...] = ()  # globs for those of the driver that change a result

    def relaxations(self, kernels: Iterable[str], dtype: str | None) -> list[Relaxation]:
        """The entries that apply to a check of any of `kernels` in `dtype`."""
        kernels = tuple(kernels)
        return [entry for entry in self.relax if entry.covers(kernels, dtype)]

    def promises(self, kernel: str, dtype: str | None) -> bool:
        return any(
            globs.matches(kernel, glob) and (not dtypes or dtype is None or dtype in dtypes)
            for glob, dtypes in self.promised.items()
        )

    def check_names(self, known: Collection[str]) -> None:
        """A promise or a limit for a misspelt kernel would hold for nothing, in silence."""
        scoped = [glob for entry in (*self.relax, *self.limits) for glob in entry.kernels]
        index = globs.GlobIndex(names := [*self.promised, *scoped])
        matched = {glob for kernel in known for glob in index.matching(kernel)}
        for name in names:
            if name not in matched:
                raise SetupError(f"{self.path}: `{name}` matches no kernel{did_you_mean(name, known)}")


def load(path: str | Path) -> DeviceFile:
    text = files.read_text(path, files.MOST_TOML)
    return _Reader(str(path), text.split("\n")).device_file(files.parse_toml(text, path))


def current() -> DeviceFile:
    """The file that NPU_TEST_DEVICE_FILE names, or an empty one."""
    return _load_once(os.environ.get(settings.DEVICE_FILE, ""))


@functools.cache
def _load_once(path: str) -> DeviceFile:
    return load(path) if path else DeviceFile()


@dataclass
class _Reader:
    """Checks a parsed file. TOML parsers keep no positions, so a fault's line is found in the text."""

    path: str
    lines: list[str]
    start: int = 0  # the line on which the table being read begins

    def find(self, word: str) -> list[int]:
        pattern = re.compile(rf"[^#]*(?<!\w){re.escape(word)}(?!\w)")
        return [n for n, line in enumerate(self.lines) if n >= self.start and pattern.match(line)]

    def refuse(self, word: object, problem: str) -> NoReturn:
        line = (self.find(str(word)) or [self.start])[0] + 1
        raise SetupError(f"{self.path}, line {line}: {problem}")

    def among(self, words: Iterable[str], choices: tuple[str, ...], what: str) -> None:
        for word in words:
            if word not in choices:
                hint = did_you_mean(word, choices) or f"; choose from {', '.join(choices)}"
                self.refuse(word, f"{word!r} is not {what}{hint}")

    def names(self, key: str, value: object) -> tuple[str, ...]:
        names = [value] if isinstance(value, str) else value
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            self.refuse(key, f"{key} must be a list of names in quotes")
        return tuple(name.strip() for name in names)

    def kernels(self, key: str, value: object) -> tuple[str, ...]:
        kernels = self.names(key, value)
        for kernel in kernels:
            if not re.fullmatch(r"[a-zA-Z0-9_*?]{1,200}", kernel):
                self.refuse(kernel or key, f"{kernel!r} is not a kernel name or glob")
        return kernels

    def variables(self, value: object) -> tuple[str, ...]:
        names = self.names("variables", value)
        for name in names:
            if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_*?]{1,199}", name):
                self.refuse(
                    name or "variables", f"{name!r} is not a variable's name, or a glob such as ACME_*"
                )
        return names

    def dtypes(self, key: str, value: object) -> tuple[str, ...]:
        dtypes = self.names(key, value)
        if not dtypes:
            self.refuse(key, f"{key} is an empty list; name at least one dtype")
        self.among(dtypes, (*DTYPES, "*"), "a dtype")
        return () if "*" in dtypes else dtypes

    def device_file(self, document: dict[str, Any]) -> DeviceFile:
        if (stated := document.get("format", FORMAT)) not in (FORMAT, str(FORMAT)):
            self.refuse("format", f"format is {stated!r}, and this version reads format {FORMAT}")
        self.among(
            document,
            ("format", "promised", "variables", "relax", "limit", "peak"),
            "a key of the device file",
        )
        promised, peaks = self.promised(document.get("promised", [])), self.peaks(document.get("peak", {}))
        variables = self.variables(document.get("variables", []))
        relax = self.entries("relax", document, self.relaxation)
        return DeviceFile(
            promised, relax, self.entries("limit", document, self.limit), peaks, self.path, variables
        )

    def entries(self, key: str, document: dict[str, Any], read: Callable[[Any], Entry]) -> tuple[Entry, ...]:
        entries, self.start = document.get(key, []), 0
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            self.refuse(key, f"begin each entry with [[{key}]], in double brackets")
        starts = [n for n, line in enumerate(self.lines) if re.match(rf"\s*\[\[\s*{key}", line)]
        found = []
        for number, entry in enumerate(entries):
            self.start = starts[number] if number < len(starts) else 0
            found.append(read(entry))
        return tuple(found)

    def peaks(self, table: object) -> dict[str, float]:
        if not isinstance(table, dict):
            self.refuse("peak", "write [peak], then bytes and each dtype with its rate per second")
        self.among(table, ("bytes", *DTYPES), "a key of [peak]")
        return {key: self.positive(key, value) for key, value in table.items()}

    def positive(self, key: str, value: Any) -> float:
        if type(value) not in (int, float) or not 0 < value < 1e300:
            self.refuse(key, f"{key} is {value!r}; it must be a finite number above 0")
        return value

    def promised(self, value: object) -> dict[str, tuple[str, ...]]:
        if isinstance(value, dict):
            return {self.kernels(key, key)[0]: self.dtypes(key, dtypes) for key, dtypes in value.items()}
        return dict.fromkeys(self.kernels("promised", value), ())

    def scope(self, table: str, entry: dict[str, Any], *keys: str) -> tuple[Any, Any, str]:
        """The kernels, dtypes and reason, which every entry has."""
        for key in {"promised", "variables"}.intersection(entry):
            self.refuse(key, f"move {key} above the first [[{table}]]")
        self.among(entry, ("kernels", "dtypes", "reason", *keys), f"a key of [[{table}]]")
        what = "relaxation" if table == "relax" else table
        if not isinstance(reason := entry.get("reason"), str) or not reason.strip():
            self.refuse(table, f'this {what} needs a reason = "..."; every report shows it')
        if not entry.get("kernels"):
            self.refuse(table, f'this {what} needs kernels = [...]; write ["*"] for all of them')
        kernels = self.kernels("kernels", entry["kernels"])
        return kernels, self.dtypes("dtypes", entry.get("dtypes", "*")), " ".join(reason.split())

    def limit(self, entry: dict[str, Any]) -> Limit:
        scope = self.scope("limit", entry, "traits", "when")
        if not (entry.get("traits") or entry.get("when")):
            self.refuse(
                "limit", f"this limit needs when = [...], or traits = [...] out of {', '.join(Trait)}"
            )
        traits = self.names("traits", entry.get("traits", []))
        self.among(traits, tuple(trait.value for trait in Trait), "a trait")
        clauses = tuple(" ".join(clause.split()) for clause in self.names("when", entry.get("when", [])))
        lines = tuple(map(self.line_of_clause, clauses))
        for clause, line in zip(clauses, lines):
            try:
                Condition((clause,))
            except ValueError as error:
                raise SetupError(f"{self.path}, line {line}: {clause[:MOST_CHARACTERS]!r}: {error}") from None
        return Limit(*scope, traits, Condition(clauses), lines)

    def line_of_clause(self, clause: str) -> int:
        """TOML may escape its quotes, so only the letters and signs are looked for."""

        def bare(text: str) -> str:
            return re.sub(r"""[\s\\"']""", "", text)

        lines = enumerate(self.lines[self.start : self.start + _MOST_LINES_OF_A_LIMIT], self.start)
        found = (n for n, line in lines if bare(clause) in bare(line[:_MOST_COLUMNS].partition("#")[0]))
        return next(found, self.start) + 1

    def relaxation(self, entry: dict[str, Any]) -> Relaxation:
        scope = self.scope("relax", entry, "mantissa_bits", "units", "flush_denormals")
        bits, units, flush = (
            entry.get("mantissa_bits"),
            entry.get("units"),
            entry.get("flush_denormals", False),
        )
        if bits is not None and (type(bits) is not int or not 1 <= bits <= 52):
            self.refuse("mantissa_bits", f"mantissa_bits is {bits!r}; it must be a whole number, 1 to 52")
        if not isinstance(flush, bool):
            self.refuse("flush_denormals", f"flush_denormals is {flush!r}; it must be true or false")
        if bits is None and units is None and not flush:
            self.refuse("relax", "this relaxes nothing; give mantissa_bits, units or flush_denormals")
        return Relaxation(*scope, bits, None if units is None else self.positive("units", units), flush)
