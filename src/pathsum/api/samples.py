"""What the model makes of a few rows. A misread file gives targets that it finds most unlikely."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from pathsum.api.cases import case_of
from pathsum.api.chats import text_before_target
from pathsum.circuits.costs import cost_of_passes
from pathsum.datasets.columns import whole_number
from pathsum.datasets.doubts import number_or_id
from pathsum.datasets.prompts import Prompts
from pathsum.datasets.questions import Question
from pathsum.errors import PathsumError
from pathsum.linearised.cases import Case
from pathsum.model.forward import Hooks, forward
from pathsum.model.loading import Loaded
from pathsum.model.tokens import needs_space
from pathsum.text import plural

_MOST_ROWS, _MOST_TOKENS = 9, 512
# A toy's few tokens are not a tokenizer's, and none of them is far down a ranking.
_SMALLEST_VOCABULARY = 1000
_UNLIKELY_RANK = 1000
_CLASSES, _BYTES = 10, 256
_CLEARLY_LIKELIER = 2.0  # in nats


def notes_on_tokens(model: Loaded, read: Prompts, question: Question) -> list[str]:
    """The notes that one of the rows would have alone. The others' would say the same."""
    each = [case.notes for _, case in _cases(model, question, read.questions)]
    most = max(each, key=len, default=())
    return list(most)


def unlikely_targets(model: Loaded, read: Prompts, question: Question) -> list[str]:
    if model.vocabulary.size < _SMALLEST_VOCABULARY:
        return []
    found = []
    for _, case, logits in _run(model, question, [row for row in read.questions if row.target]):
        rank = int((logits > logits[list(case.target)].max()).sum()) + 1
        found.append((rank, case))
    unlikely = [(rank, case) for rank, case in found if rank > _UNLIKELY_RANK]
    if 2 * len(unlikely) <= len(found):
        return []
    rank, case = unlikely[0]
    tried, target = plural(len(found), "row"), model.vocabulary.labels(case.target)
    return [
        f"The model finds these targets most unlikely, in {len(unlikely)} of {tried} tried. On line "
        f"{case.line}, {target} has rank {rank:,} among its predictions. Check that any ids are this "
        "tokenizer's, and that the right column is the target."
    ]


def check_numbers(model: Loaded, read: Prompts, question: Question) -> None:
    """Stop if whole numbers were read as ids and look like numbers, or the other way round."""
    if read.ambiguous is None or model.vocabulary.size < _SMALLEST_VOCABULARY:
        return
    rows = [row for row in read.questions if _number(row) is not None]
    ids = [row.target[0] for row in rows if isinstance(row.target[0], int)]
    if ids and max(ids) < _CLASSES:
        raise PathsumError(
            f"{read.ambiguous} holds small whole numbers, which are seldom token ids. If they are "
            f"classes, name another column as the target. {number_or_id(read.ambiguous)}"
        )
    if read.ambiguous.endswith("_idx") and max(ids, default=0) >= _BYTES:
        return  # If these are unlikely, they are another tokenizer's.
    # Any number can be taken for an id, but the ids of single bytes are seldom what is meant.
    rows = [row for row in rows if ids or (_number(row) or 0) >= _BYTES]
    rows = [replace(row, multi_token="whole") for row in rows]  # so that no long number is refused
    votes = []
    for row, case, logits in _run(model, question, rows):
        number = _number(row) or 0
        margin = 0.0 if number < _BYTES else _CLEARLY_LIKELIER
        other = _digits(model, question, row) if isinstance(row.target[0], int) else number
        votes.append(other < len(logits) and logits[other] > logits[case.target[0]] + margin)
    if 2 * sum(map(bool, votes)) > len(votes):
        raise PathsumError(
            f"{read.ambiguous} holds whole numbers. In this layout they would be "
            f"{'token ids' if ids else 'the answers themselves'}, but the model finds them likelier "
            f"as {'numbers' if ids else 'token ids'}. {number_or_id(read.ambiguous)}"
        )


def _number(row: Question) -> int | None:
    """The row's target, if it is a whole number that could be an id."""
    number = whole_number(row.target[0]) if len(row.target) == 1 else None
    is_text = isinstance(row.prompt, str)
    return number if is_text and number is not None and number >= 0 else None


def _digits(model: Loaded, question: Question, row: Question) -> int:
    """The first token of the row's target, written out as a number."""
    digits = str(row.target[0])
    spaced = needs_space(text_before_target(row.prompt, question.chat), digits)
    return model.vocabulary.pieces(" " + digits if spaced else digits)[0]


def _cases(
    model: Loaded, question: Question, rows: Sequence[Question]
) -> Iterator[tuple[Question, Case]]:
    """A few rows from all through the file. One that cannot be used is reported when it is run."""
    tokens = 0
    for row in rows[:: max(1, len(rows) // _MOST_ROWS)][:_MOST_ROWS]:
        asked = question.of(row)
        if isinstance(asked.at, int):  # A name may need the contrast, and nothing else here does.
            asked = replace(asked, contrast=None, blank=None)
        try:
            case = case_of(model, asked)
        except PathsumError:
            continue
        yield row, case
        tokens += len(case.ids)
        if tokens > _MOST_TOKENS:
            return


def _run(
    model: Loaded, question: Question, rows: Sequence[Question]
) -> Iterator[tuple[Question, Case, Float[Tensor, "vocab"]]]:
    weights = model.weights
    for row, case in _cases(model, question, rows):
        ids = case.ids[: case.position + 1]
        if cost_of_passes(weights, len(ids), memory=weights.run_bytes(len(ids))).fits:
            with torch.no_grad():
                normed = forward(weights, model.embed([ids]), Hooks())
                logits = weights.logits(normed[:, -1])[0, : model.vocabulary.size]
            yield row, case, logits.cpu()
