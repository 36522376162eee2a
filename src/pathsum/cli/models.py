"""Commands about a model, with no prompt."""

from typing import Annotated, Literal

from cyclopts import Parameter

import pathsum
from pathsum.cli.options import COMMON, Common, Flag, ModelName

Token = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


def info(model: ModelName, /, *, length: int | None = None, common: Common = COMMON) -> None:
    """The model as it was read, its path counts, and the memory it needs. It downloads no weights.

    Parameters
    ----------
    length
        The number of tokens to count paths and memory for. The default is 15.
    """
    from pathsum.model.loading import load

    loaded = load(model, common.only_revision, common.device, common.dtype, download_weights=False)
    common.show(pathsum.Model(loaded).info(length))


def table(
    model: ModelName,
    kind: Literal["bigram", "ov", "qk", "trigram"],
    /,
    *heads: str,
    row: Token = None,
    column: Token = None,
    top: int = 20,
    smallest: Flag = False,
    own: Flag = False,
    embedding: Literal["plain", "effective"] | None = None,
    no_divisors: Flag = False,
    distance: int | None = None,
    common: Common = COMMON,
) -> None:
    """A table from tokens to tokens, read off the weights.

    Parameters
    ----------
    kind
        The direct path, a head's OV or QK table, or its skip-trigrams.
    heads
        Earliest first. Several make a virtual head (ov), or keys by way of earlier heads (qk).
    row
        Keep to this current token (bigram), source (ov, trigram) or query (qk).
    column
        Keep to this next token (bigram), output (ov) or key (qk).
    top
        How many entries to list.
    smallest
        List the most negative entries.
    own
        Say where each token's own entry ranks in its row.
    embedding
        The default is effective (after layer 0) for a model with MLPs, and otherwise plain.
    no_divisors
        Leave out every norm's divisor.
    distance
        Under rotary, how far the key is before the query. The default is 1.
    """
    result = common.load(model).table(
        kind,
        *heads,
        row=row,
        column=column,
        top=top,
        smallest=smallest,
        own=own,
        embedding=embedding,
        divisors=not no_divisors,
        distance=distance,
    )
    common.show(result)


def compose(
    model: ModelName,
    head: str | None = None,
    /,
    *,
    kind: str | None = None,
    top: int | None = None,
    common: Common = COMMON,
) -> None:
    """Q-, K- and V-composition scores between heads, largest first.

    Parameters
    ----------
    head
        Keep to the pairs that this head is in.
    kind
        Keep to Q, K or V.
    top
        How many to list. By default a table has 20, and JSON has them all.
    """
    common.show(common.load(model).compose(head, kind=kind, top=top))


def heads(
    model: ModelName,
    /,
    *,
    sort: str = "induction",
    top: int | None = None,
    seed: int = 0,
    common: Common = COMMON,
) -> None:
    """What each head does: induction, previous token, duplicate token, copying.

    Parameters
    ----------
    sort
        induction, previous, duplicate, copying, own_rank or name.
    top
        How many to list. By default a table has 20, and JSON has them all.
    seed
        For the random tokens.
    """
    common.show(common.load(model).heads(sort, top=top, seed=seed))


COMMANDS = (table, compose, heads, info)
