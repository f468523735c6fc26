"""Judge a Call in every mode. The witness says which kernels the operator chose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from op_test_base.checks.compare import Expected
from op_test_base.classic import python_api
from op_test_base.classic.call import Call, likely_kernels
from op_test_base.classic.program import FIXED, Backward, Program, Result
from op_test_base.device import Device, cpu
from op_test_base.device.trace import Launch
from op_test_base.engine.examine import Examiner
from op_test_base.engine.ledger import KernelFailure, Ledger
from op_test_base.engine.trial import Trial
from op_test_base.modes import dygraph, static
from op_test_base.modes.guards import dygraph_on
from op_test_base.records.case import Case, Observation
from op_test_base.records.errors import Unsupported
from op_test_base.records.evidence import Evidence

__unittest = __tracebackhide__ = True

API_LEFT_OUT = "python_api was left out in {}: on the CPU too it does not compute what op_type does"


class CallExaminer(Examiner):
    def __init__(self, call: Call, device: Device, evidence: Evidence, rerun: str) -> None:
        self.call, self.device = call, device
        self.ledger = Ledger(device, (), None, evidence, rerun)
        super().__init__(self.ledger, thorough=False)
        self.forward_kernels: Sequence[str] = ()

    def run_program(
        self, wanted: Sequence[int], backward: Backward | None = None, with_free: bool = True
    ) -> dict[str, Result]:
        """Raises Unsupported unless the operator's kernels were the device's own."""
        program = Program(self.call, backward, with_free)
        launches: list[Launch] = []
        try:
            results = program.run(self.device, launches, wanted)
        except Exception as error:
            # The last kernel to start is the one that raised.
            last = [
                launch
                for launch in launches
                if launch.op in program.tested_operators or launch.op == self.call.op_type
            ][-1:]
            self._adopt(last, launches, backward is not None)
            self.ledger.fail_on(error, FIXED, str(self.call))
        own = [launch for launch in launches if launch.op in program.tested_operators]
        if not own:
            raise Unsupported(f"Paddle runs {self.call.op_type} without a kernel of the device")
        self._adopt(own, launches, backward is not None)
        self.ledger.evidence.samples += 1
        return results

    def _adopt(self, own: list[Launch], launches: list[Launch], is_gradient: bool) -> None:
        ledger, evidence = self.ledger, self.ledger.evidence
        found = dict.fromkeys(launch.kernel for launch in own)
        ledger.kernels = tuple(found) or likely_kernels(self.call.op_type, is_gradient)
        ledger.dtype = own[-1].dtype if own else None
        evidence.kernels = list(dict.fromkeys([*evidence.kernels, *ledger.kernels]))
        evidence.dtype = evidence.dtype or ledger.dtype
        self.forward_kernels = list({launch.kernel for launch in launches if launch.op == self.call.op_type})
        if own:
            ledger.require_kernels()
        ledger.record("legacy", launches)

    def judge(
        self,
        results: dict[str, Result],
        outputs: list[Expected | None],
        gradients: dict[int, Expected] | None = None,
    ) -> Trial:
        names = [tensor.name for tensor in self.call.inputs]
        trial = Trial(
            Case(list, self.call.arrays, names),
            str(self.call),
            ("legacy",),
            outputs,
            gradients or {},
            output_names=[tensor.name for tensor in self.call.outputs],
        )
        for mode, result in results.items():
            self._judge(trial, result, mode)
            for tensor, expected, lod in zip(self.call.outputs, outputs, result.lods):
                if expected and tensor.lod and lod != [list(level) for level in tensor.lod]:
                    problem = f"output {tensor.name} has the LoD {lod}, expected {tensor.lod}"
                    self.ledger.fail(problem, mode, trial.description)
        return trial

    def judge_forward(self, results: dict[str, Result], outputs: list[Expected | None]) -> None:
        """In a gradient check, where a wrong output is not the fault of the kernels under test."""
        self._forward_kernels = self.forward_kernels
        try:
            self.judge(results, outputs)
        finally:
            self._forward_kernels = ()

    def judge_python_api(
        self,
        trial: Trial,
        api: Callable[..., Any],
        result_slots: Sequence[str] | None,
        backward: Backward | None = None,
    ) -> None:
        """Vendors' set-ups never call `python_api` on a device, so it is often out of step with the rest."""
        try:
            case, returned = python_api.as_case(self.call, api, result_slots, backward)
        except Exception:
            self.ledger.note_relaxed([API_LEFT_OUT.format("every mode")])
            return

        def attempt(judge: CallExaminer, case: Case, mode: str) -> list[Launch]:
            launches: list[Launch] = []
            try:
                observations = _observe(case, judge.device, mode, launches)
            except Exception as error:
                judge.ledger.fail_on(error, mode, trial.description)
            outputs = [each if position in returned else None for position, each in enumerate(trial.outputs)]
            for label, seen in observations.items():
                judge._judge(replace(trial, case=case, outputs=outputs), seen, label)
            return launches

        for mode in ("dygraph", "static"):
            evidence = self.ledger.evidence
            before = replace(evidence)
            try:
                launches = attempt(self, case, mode)
            except (KernelFailure, Unsupported):
                if not self.device.is_cpu and self._works_on_cpu(lambda judge: attempt(judge, case, mode)):  # noqa: B023
                    raise
                vars(evidence).update(vars(before))
                self.ledger.note_relaxed([API_LEFT_OUT.format(mode)])
                continue
            if any(launch.kernel in self.ledger.kernels for launch in launches):
                self.ledger.record(mode, launches)

    def _works_on_cpu(self, attempt: Callable[[CallExaminer], object]) -> bool:
        try:
            attempt(CallExaminer(self.call, cpu(), Evidence(), ""))
        except (KernelFailure, Unsupported):
            return False
        return True


def _observe(case: Case, device: Device, mode: str, launches: list[Launch]) -> dict[str, Observation]:
    if mode == "dygraph":
        with dygraph_on(device):
            return {mode: dygraph.run(case, device, launches=launches, views=False)}
    return {mode: static.run([case], device, launches=launches)[0]}
