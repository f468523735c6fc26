"""The outcome of a mutation campaign, for the screen and as JSON."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from op_test_base.sim import faults
from op_test_base.tools.mutate.campaign import Campaign
from op_test_base.tools.mutate.mutants import Exclusion, Mutant

FORMAT = 1
_TITLES = {
    Exclusion.IMPOSSIBLE: "Left out, because no kernel of the operator can have the fault",
    Exclusion.NOT_SIMULATED: "Left out, because the simulator cannot plant it: the tests may miss these",
}


@dataclass
class Score:
    mutants: list[Mutant]
    left_out: list[Mutant]
    campaign: Campaign
    command: Sequence[str]  # reruns one mutant, once its kernel and fault are added

    def missed(self) -> list[Mutant]:
        return [mutant for mutant in self.mutants if str(mutant) not in self.campaign.caught]

    def lines(self) -> Iterator[str]:
        missed, invented = self.missed(), [mutant for mutant in self.mutants if not mutant.source]
        if missed:
            yield "Missed"
        for mutant, why in zip(missed, self._reasons(missed)):
            note = mutant.note or mutant.source
            yield f"  {mutant.row:4}{mutant}{f' ({note})' if note else ''}: {why}"
            yield f"        {self._rerun(mutant)}"
        yield from self._table(
            "By kernel, where any was missed", lambda m: m.kernel, [m for m in missed if not m.source]
        )
        yield from self._table("By fault", lambda mutant: f"{mutant.row:4}{mutant.group}", invented)
        yield from self._table("By row", lambda m: f"{m.row:4}{faults.ROWS[m.row]}", invented)
        rules = [mutant.left_out for mutant in self.left_out if mutant.left_out]
        left_out = {kind: Counter(rule.reason for rule in rules if rule.kind is kind) for kind in Exclusion}
        for kind, reasons in left_out.items():
            yield from [f"\n{_TITLES[kind]}"] * bool(reasons)
            yield from (f"  {count:6}  {reason}" for reason, count in reasons.most_common())
        yield ""
        for file, reason in self.campaign.broken.items():
            yield f"{file}: {reason}"
        verdicts = Counter(test.passed for test in self.campaign.baselines.values())
        yield f"Tests used: {verdicts[True]}; {verdicts[False]} more do not pass even without a fault."
        if invented:
            impossible, not_simulated = (left_out[kind].total() for kind in Exclusion)
            yield (
                f"Caught {self._score(invented)} faults planted in {len({m.kernel for m in invented})} "
                f"kernels of the simulator. Left out: {impossible} impossible, {not_simulated} not simulated."
            )
        if reported := [mutant for mutant in self.mutants if mutant.source]:
            yield f"Caught {self._score(reported)} imitations of bugs that were reported in real kernels."

    def to_dict(self) -> dict[str, Any]:
        missed = self.missed()
        reasons = dict(zip(missed, self._reasons(missed)))

        def entry(mutant: Mutant) -> dict[str, str]:
            fields = {"kernel": mutant.kernel, "fault": mutant.fault, "row": mutant.row}
            fields |= {"source": mutant.source} if mutant.source else {}
            if mutant in reasons:
                return {**fields, "status": "missed", "reason": reasons[mutant], "rerun": self._rerun(mutant)}
            return {**fields, "status": "caught", "test": self.campaign.caught[str(mutant)]}

        return {
            "format": FORMAT,
            "caught": len(self.mutants) - len(missed),
            "missed": len(missed),
            "mutants": list(map(entry, self.mutants)),
            "left_out": [
                {"kernel": m.kernel, "fault": m.fault, "reason": m.left_out.reason, "kind": m.left_out.kind}
                for m in self.left_out
                if m.left_out
            ],
            "broken_files": self.campaign.broken,
        }

    def _reasons(self, missed: Sequence[Mutant]) -> Iterator[str]:
        tests = [test for test in self.campaign.baselines.values() if test.passed]
        tested = {kernel for test in tests for kernel in test.triggers}
        for mutant in missed:
            if mutant.kernel not in tested:
                yield "no passing test runs the kernel"
            else:
                yield (
                    "it struck, and every test passed"
                    if str(mutant) in self.campaign.struck
                    else "no test reached it"
                )

    def _rerun(self, mutant: Mutant) -> str:
        return shlex.join([*self.command, "--kernel", mutant.kernel, "--fault", mutant.fault])

    def _table(self, title: str, key: Callable[[Mutant], str], shown: Sequence[Mutant]) -> Iterator[str]:
        groups: dict[str, list[Mutant]] = {key(mutant): [] for mutant in shown}
        for mutant in (each for each in self.mutants if not each.source):
            groups.get(key(mutant), []).append(mutant)
        if groups:
            yield f"\n{title}"
        # The shorter row name first, so that E2 comes before E10.
        for name in sorted(groups, key=lambda name: (len(name.split()[0]) if " " in name else 0, name)):
            yield f"  {name:50}{self._score(groups[name]):>24}"

    def _score(self, mutants: Sequence[Mutant]) -> str:
        caught = sum(str(mutant) in self.campaign.caught for mutant in mutants)
        # Rounded down: 100 % means every one.
        return f"{caught} of {len(mutants)} ({caught * 1000 // len(mutants) / 10:.1f} %)"
