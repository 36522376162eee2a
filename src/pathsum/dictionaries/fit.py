"""Whether a dictionary is read as it was trained, judged by how well it reconstructs.

The yardstick is the mean vector of a sample text, which a dictionary with no features could give.
A dictionary for one kind of text may lose to it on the sample, and any may on an odd prompt. A
misread one loses on both.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from jaxtyping import Bool
from torch import Tensor

from pathsum.dictionaries.dictionary import Code, Dictionary, Fit, code_of
from pathsum.errors import PathsumError
from pathsum.model.forward import Trace
from pathsum.model.loading import Loaded
from pathsum.model.recording import record
from pathsum.model.units import in_words

_SAMPLE = (
    "The river rose in the spring of 1927, and the town council met twice a day. Nobody could say "
    "how high the water would come, so the baker moved her flour upstairs and waited for news."
)
_MASSIVE = 5  # times the median norm
_ENOUGH = 4  # vectors, for a prompt to have a mean of its own
_CLEARLY = 0.4  # of the error without centring, which is SAELens's own reading
_ROUNDING = 0.01  # An object may compute in half precision.


def sample_run(model: Loaded) -> Trace:
    vocabulary = model.vocabulary
    ids = vocabulary.encode(_SAMPLE) if vocabulary.reads_text else range(vocabulary.size)
    ids = [vocabulary.bos or 0, *ids[:63]][: model.weights.context]
    return record(model.weights, model.embed([ids]))


def best_of(readings: Mapping[str, Dictionary], sample: Trace) -> Dictionary:
    """The reading with the least error, and its fit. They all reconstruct the same vector."""
    codes = {words: code_of(one, sample) for words, one in readings.items()}
    first = next(iter(codes.values()))
    limit = _MASSIVE * float(first.vectors.norm(dim=-1).median())
    mean = first.vectors[_usual(first, limit)].mean(0)
    losses = {words: _loss(code, mean, limit) for words, code in codes.items()}
    words, *others = sorted(losses, key=losses.__getitem__)
    best = readings[words]
    notes = [
        f"{best.name} does not record exactly what it reads. It is given {words}. On a sample text "
        f"that leaves {losses[words]:.1%} of the variance unexplained, against {losses[other]:.1%} "
        f"for {other}."
        for other in others
    ]
    fit = Fit(mean, limit, losses[words], {other: readings[other] for other in others})
    return replace(best, fit=fit, notes=(*best.notes, *notes))


def centred_if_so(plain: Dictionary, sample: Trace) -> Dictionary:
    """One that was trained on centred vectors gives back vectors with next to no mean.

    So only the error's mean is compared. It is too small a part of the whole error to show there.
    """
    centred = replace(plain, centred=True)
    if not centred.centres(centred.writes):
        return plain
    as_is, less_mean = (
        float(code_of(each, sample).errors[0, 1:].mean(-1).abs().median())
        for each in (plain, centred)
    )
    best = centred if less_mean < _CLEARLY * as_is else plain
    note = (
        f"{plain.name} does not record whether it was trained on centred vectors. Each is taken "
        f"{'less its mean' if best.centred else 'as it is'}. On a sample text the error in a "
        f"vector's mean is {less_mean:.1e} with centring, and {as_is:.1e} without."
    )
    return replace(best, notes=(*best.notes, note))


def projects(dictionary: Dictionary, sample: Trace) -> bool:
    """Whether an object is plain directions: none of its error lies along any of them."""
    code = code_of(dictionary, sample)
    missed, whole = ((x @ code.directions.T).norm(dim=-1) for x in (code.errors, code.vectors))
    return bool(missed.median() < _ROUNDING * whole.median())


def check_fit(model: Loaded, dictionaries: Sequence[Dictionary], ids: Sequence[int]) -> None:
    doubted = [(one, one.fit) for one in dictionaries if one.fit and one.fit.loss > 1]
    if not doubted:
        return
    trace = record(model.weights, model.embed([ids]))
    for dictionary, fit in doubted:
        loss = _loss(code_of(dictionary, trace), fit.mean, fit.limit)
        for words, rival in fit.rivals.items():
            if _loss(code_of(rival, trace), fit.mean, fit.limit) < min(1, loss):
                raise PathsumError(
                    f"{dictionary.name} does not record exactly what it reads. On this prompt it does "
                    f"best with {words}, but on a sample text it does not. Say in its config how it "
                    "was trained: model_from_pretrained_kwargs for SAELens, transcode for sparsify."
                )
        if loss > 1:
            raise PathsumError(
                f"{dictionary.name} reconstructs {in_words(dictionary.writes)} worse than the mean "
                f"vector does. Its squared error is {loss:,.2f} times as large on this prompt, and "
                f"{fit.loss:,.2f} times on a sample text, so its features would mean nothing. Check "
                "its model, its site and its centring, and that it was trained on such text. If it "
                "is not meant to reconstruct, give its directions as a matrix."
            )


def _loss(code: Code, mean: Tensor, limit: float) -> float:
    """The dictionary's squared error over the mean vector's. With no usual vector, it is zero."""
    usual = _usual(code, limit)
    vectors = code.vectors[usual]
    spread = (vectors - mean).square().sum()
    if len(vectors) >= _ENOUGH:
        spread = spread.minimum(vectors.var(0).sum() * len(vectors))
    return float(code.errors[usual].square().sum() / spread.clamp(min=1e-30))


def _usual(code: Code, limit: float) -> Bool[Tensor, "prompt pos"]:
    """Position 0 and massive vectors would outweigh the rest, and training often leaves them out."""
    usual = code.vectors.norm(dim=-1) <= limit
    usual[:, 0] = False
    return usual
