"""All the paths of a run, or those that match a pattern."""

from functools import cached_property

from jaxtyping import Float
from torch import Tensor

from pathsum.errors import PathsumError
from pathsum.grammar.parser import parse
from pathsum.grammar.patterns import EVERYTHING, Pattern
from pathsum.linear.members import in_detail
from pathsum.linear.run import LinearRun
from pathsum.linear.targets import exact
from pathsum.paths import meaning
from pathsum.paths.automaton import Automaton, compile_pattern
from pathsum.paths.bounds import Bounds, Moments
from pathsum.paths.flow import Plan, final_streams
from pathsum.paths.search import Largest, choose_bounds, largest
from pathsum.paths.total import check_rounding, path_count, whole_stream


class PathSet:
    """Sums are for every prompt of the run. Counts and searches take its first.

    Its `run` has the detail that the pattern needs, and so may not be the one that it was given.
    """

    def __init__(
        self, run: LinearRun, pattern: Pattern = EVERYTHING, within: "PathSet | None" = None
    ) -> None:
        if pattern is not EVERYTHING:
            meaning.check(pattern, run)
            run = in_detail(run, meaning.detail_of(pattern, run))
        self.run, self.pattern, self._within = run, pattern, within
        self.text: str | None = None  # the pattern as it was written
        # Bounds depend on the automaton, and not on k or the target, so one proof serves later searches.
        self._bounds: dict[tuple[object, type[Bounds]], Bounds] = within._bounds if within else {}

    @property
    def all(self) -> "PathSet":
        return self._within or self

    @property
    def is_measured(self) -> bool:
        """With no pattern to keep to, the forward pass already holds what each unit wrote."""
        return self.pattern is EVERYTHING and bool(self.run.measured)

    @cached_property
    def automaton(self) -> Automaton:
        return compile_pattern(self.pattern, self.run)

    @cached_property
    def sums(self) -> Float[Tensor, "prompt"]:
        """Taken through the linear stages, and so apart from the target's measured total."""
        return self.run.target.of_stream(self.stream())

    def found_sums(self, sums: Float[Tensor, "prompt"]) -> None:
        """From a pass back through the same stages, which spares `sums` its own."""
        vars(self).setdefault("sums", sums)

    @cached_property
    def errors(self) -> Float[Tensor, "prompt"]:
        """The measured total, less the constant and all paths. It must be no more than rounding."""
        run, target = self.run, self.run.target
        errors = target.totals - target.constants - self.all.sums
        stream = run.trace.stream(target.layer)[..., run.prompts, run.alignment.index, :]
        terms = (stream[..., target.rows, :] * target.covectors).abs().sum((-2, -1))
        sizes = exact(terms).reshape(-1, len(errors)).sum(0) + target.constants.abs()
        check_rounding(run.model, errors, sizes + target.totals.abs())
        return errors

    @cached_property
    def count(self) -> int:
        return path_count(self.run, self.automaton)

    @property
    def notes(self) -> list[str]:
        """Why some or all of a written pattern matches nothing."""
        if self.text is None:
            return []
        if not self.count:
            note = f"{self.pattern} matches no path here: no path meets all of its conditions."
            if self.run.contrasted:
                note += (
                    " Paths start where the runs differ, and a query reads only its own position."
                )
            if self.run.codes:
                note += " A feature starts a path only where it is active."
            return [note]
        notes = list(meaning.faults(self.pattern, self.run))
        if self.run.case.view == "carry" and self.run.has_mlp_steps:
            notes.append(
                "The MLPs that a pattern names are listed and counted as steps. Any MLP may still come "
                "between two of its steps."
            )
        return notes

    def stream(self) -> Float[Tensor, "prompt pos d"]:
        """What these paths add to the stream, at every position."""
        if self.pattern is EVERYTHING:
            return whole_stream(self.run)
        plan = Plan(self.run, self.automaton)
        plan.cost.check("This sum", "Use a simpler pattern or a shorter prompt.")
        return final_streams(plan).sum(0)

    def matching(self, text: str | None) -> "PathSet":
        """The paths that match a written pattern. One that plainly can match none is refused."""
        if text is None:
            return self
        found = self.subset(parse(text))
        found.text = text
        for prompt in range(len(self.run.cases)):
            one = found.only(prompt)
            for fault in meaning.faults(found.pattern, one.run):
                if not one.count:
                    raise PathsumError(fault)
        return found

    def subset(self, pattern: Pattern) -> "PathSet":
        return PathSet(self.all.run, pattern, self.all)

    def only(self, prompt: int) -> "PathSet":
        return self if len(self.run.cases) == 1 else PathSet(self.run.only(prompt), self.pattern)

    def on(self, run: LinearRun) -> "PathSet":
        """All the paths of a run with another target. On the same stages, the bounds still hold."""
        found = PathSet(run)
        if run.stages == self.run.stages:
            found._bounds = self._bounds
        return found

    def largest(self, k: int, prove: bool | None) -> Largest:
        # A position such as @target may stand elsewhere for another target.
        matched = self.pattern, tuple(self.automaton.position_tests[0]), self.run.stages
        proved = prove is None and (matched, Moments) in self._bounds
        kind = Moments if proved else choose_bounds(self.run, self.automaton, prove=prove)
        if (matched, kind) not in self._bounds:
            self._bounds.clear()
            self._bounds[matched, kind] = kind(self.run, self.automaton)
        return largest(self.run, self._bounds[matched, kind], k)
