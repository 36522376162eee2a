"""The one way that many rows are run: as cases, in batches, less those that cannot be used."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from pathsum.budget import free_memory
from pathsum.errors import PathsumError, is_out_of_memory
from pathsum.many.question import Question
from pathsum.model.cases import GHOST, Case
from pathsum.model.loading import Loaded
from pathsum.model.memory import run_bytes
from pathsum.progress import track

Done = TypeVar("Done")

_PADDED = 1.25  # the most tokens that a batch has for each of its prompts' own
_TOKENS_AT_ONCE = 1024
# A GPU spends a small batch waiting for the next operation, so it gets as much as fills this.
_BYTES_AT_ONCE_ON_A_GPU = 4_000_000_000

BatchWork = Callable[[Loaded, Sequence[Case]], Done]
# Does some work on each batch elsewhere, and gives the results in order.
Spread = Callable[[BatchWork[Any], list[Sequence[Case]]], Iterator[Any]]
# The line of each row that is left out, and the cause.
Skipped = list[tuple[int, str]]


def usable_cases(
    rows: Iterable[Question], case_of: Callable[[Question], Case], skipped: Skipped
) -> list[Case]:
    """The other rows are added to `skipped`."""
    cases = []
    for row in track(rows, "Tokenizing prompts"):
        try:
            cases.append(case_of(row))
        except PathsumError as refusal:
            skipped.append((row.line, str(refusal)))
    return cases


def batches(
    cases: Sequence[Case], rows: int, may_pad: Callable[[Case], bool] = lambda _: False
) -> list[Sequence[Case]]:
    """Batches of about `rows` tokens, as near to the order of the cases as they can be.

    A case that may not be padded goes with those of its own length, order and positions read.
    """
    groups = defaultdict(list)
    for number, case in sorted(enumerate(cases), key=lambda each: each[1].size):
        ghosts = tuple(token == GHOST for token in case.ids + (case.contrast or ()) if case.slots)
        shape = case.size, case.parents, tuple(case.reads), case.slots, ghosts
        kind = len(case.reads), bool(case.slots), callable(case.metric) or case.metric
        groups[kind, None if may_pad(case) else shape].append(number)
    planned: list[list[int]] = []
    for alike in groups.values():
        tokens = 0
        for number in alike:
            size = cases[number].size
            if not tokens or size * (len(planned[-1]) + 1) > min(rows, _PADDED * (tokens + size)):
                planned.append([])
                tokens = 0
            planned[-1].append(number)
            tokens += size
    return [[cases[number] for number in batch] for batch in sorted(map(sorted, planned))]


def tokens_at_once(model: Loaded, cases: Sequence[Case], runs: int) -> int:
    """For a batch of work that holds so many runs."""
    weights, longest = model.weights, max(case.size for case in cases)
    bytes_a_token = max(1, run_bytes(weights, longest) // longest)
    tokens = _TOKENS_AT_ONCE
    if weights.device.type != "cpu":
        tokens = max(tokens, _BYTES_AT_ONCE_ON_A_GPU // bytes_a_token)
    return min(tokens, free_memory(weights.device) // (4 * bytes_a_token)) // runs


class Batches:
    """Cases, in batches of about so many tokens.

    A batch that is refused, for one prompt's fault or for its size, is tried again in halves. A case
    that is refused alone goes to `skipped`, and is in no later pass. With no such list, it stops the
    job. Prompts of unequal length share a batch if the work can take them `padded`.
    """

    def __init__(
        self,
        model: Loaded,
        cases: Sequence[Case],
        tokens: int,
        skipped: Skipped | None = None,
        spread: Spread | None = None,
        *,
        padded: bool = True,
    ) -> None:
        self.model, self.cases, self._padded = model, cases, padded
        self._tokens, self._skipped, self._spread = tokens, skipped, spread

    def planned(self) -> list[Sequence[Case]]:
        """In the order that they are run."""

        def may_pad(case: Case) -> bool:
            # Some models turn a long prompt by other angles.
            return self._padded and all(
                one.weights.begins_alike(case.size, 1) for one in self.model.both
            )

        return batches(self.cases, self._tokens, may_pad)

    def each(self, job: str, work: BatchWork[Done]) -> Iterator[Done]:
        """One pass. With a `spread`, the work on several batches is sent to other processes."""
        planned = self.planned()
        tried: Iterable[Iterable[Done | _Refused]]
        if self._spread and len(planned) > 1:
            tried = self._spread(lambda model, cases: list(_in_halves(work, model, cases)), planned)
        else:
            tried = map(partial(_in_halves, work, self.model), planned)
        for done in chain.from_iterable(track(tried, job, len(planned))):
            if not isinstance(done, _Refused):
                yield done
            elif self._skipped is None:
                raise done.error
            else:
                self._skipped.append((done.line, str(done.error)))
                self.cases = [case for case in self.cases if case.line != done.line]


class _Refused(NamedTuple):
    line: int
    error: PathsumError


def _in_halves(
    work: BatchWork[Done], model: Loaded, cases: Sequence[Case]
) -> Iterator[Done | _Refused]:
    try:
        yield work(model, cases)
        return
    except PathsumError as error:
        if len(cases) == 1:
            yield _Refused(cases[0].line, error)
            return
    except (MemoryError, RuntimeError) as error:
        if len(cases) == 1 or not is_out_of_memory(error):
            raise
    # Out here, the error no longer holds the memory of the batch that failed.
    middle = len(cases) // 2
    yield from _in_halves(work, model, cases[:middle])
    yield from _in_halves(work, model, cases[middle:])
