"""Explain the problems of one test that blame one kernel, by further calls in its worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from op_test_base.core.draw import Draw
from op_test_base.core.problem import Problem
from op_test_base.core.variant import Variant
from op_test_base.core.vocabulary import Layout, Trait
from op_test_base.explain.clauses import Rule, holds
from op_test_base.explain.example import Example, Trial, symptom
from op_test_base.explain.explainer import Explainer
from op_test_base.formats import schema
from op_test_base.runner.recovery import Recovery

_TRIALS = "op_test_base.runner.trials:run"
_MOST_SEEDS = 3


class ProblemGroup:
    """The problems of one test that blame one kernel, with one symptom."""

    def __init__(self, recovery: Recovery, kernel: str, problems: list[Problem]) -> None:
        self._recovery, self._kernel, self.problems = recovery, kernel, problems
        self.smallest: list[Example | None] = [None] * len(problems)
        runs = [problem.run for problem in problems if problem.run]
        self._variant = min(runs, key=lambda run: (run != Variant(run.mode), run.mode))

    def explain(self, known: dict[Rule, Draw], deadline: float, may_search: bool) -> None:
        if not (known or may_search):
            return
        examples = self._described()
        explainer = Explainer(self._run, self._kernel, symptom(self.problems[0]), deadline)
        order = sorted(range(len(examples)), key=lambda at: self.problems[at].size)

        def unexplained(rule: Rule = ()) -> list[Draw]:
            found = [examples[at] for at in order if self.problems[at].when is None]
            return [each.draw for each in found if each and each.draw and holds(rule, each.terms)]

        for rule, smallest in known.items():
            if (draws := unexplained(rule)) and explainer.confirms(rule, [smallest, draws[0]], list(known)):
                self._note(rule, examples, explainer.smallest(rule))
        for draw in unexplained()[:_MOST_SEEDS] if may_search else ():
            if not (explainer.has_time and draw in unexplained() and (shrunk := explainer.shrunk(draw))):
                continue
            at = next(at for at in order if self.problems[at].draw == draw)
            self.problems[at] = replace(self.problems[at], smallest=shrunk.description)
            self.smallest[at] = shrunk
            if not (rules := explainer.rules()):
                break  # the calls that no condition fits would be among those of the next search too
            for rule in rules:
                example = explainer.smallest(rule)
                known.setdefault(rule, example.draw or draw)
                self._note(rule, examples, example)

    def _note(self, rule: Rule, examples: Sequence[Example | None], smallest: Example) -> None:
        when = [*[Trait.VIEW.value] * (self._variant.layout is not Layout.DENSE), *map(str, rule)]
        for at, (problem, example) in enumerate(zip(self.problems, examples)):
            if problem.when is None and example and holds(rule, example.terms):
                self.problems[at] = replace(problem, when=when, smallest=smallest.description)
                self.smallest[at] = smallest

    def _described(self) -> list[Example | None]:
        draws = [problem.draw for problem in self.problems if problem.draw]
        places = [problem.call or 0 for problem in self.problems if not problem.draw]
        found = self._ask(Trial(self._kernel, draws, places)) or [None] * len(self.problems)
        drawn, named = iter(found[: len(draws)]), iter(found[len(draws) :])
        return [next(drawn if problem.draw else named) for problem in self.problems]

    def _run(self, draw: Draw, budget: float, is_run: bool = True) -> Example | None:
        trial = Trial(self._kernel, [draw], [], self._variant if is_run else None, budget)
        reply = self._recovery.perform(_TRIALS, schema.dumps_whole(trial))
        if not reply.death:
            return schema.loads(list[Example | None], reply.answer)[0] if reply.answer else None
        problem = reply.death.note.problem or self._recovery.problem_of(reply.death)
        (example,) = self._ask(replace(trial, variant=None)) or [None]
        return example and replace(example, problems=[problem])

    def _ask(self, trial: Trial) -> list[Example | None] | None:
        answer = self._recovery.perform(_TRIALS, schema.dumps_whole(trial)).answer
        return schema.loads(list[Example | None], answer) if answer else None
