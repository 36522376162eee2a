"""Commands about a model, with no prompt."""

from typing import Literal

import pathsum
from pathsum.cli.arguments import Flag, Integer, ModelName, Text
from pathsum.cli.common import COMMON, Common


def info(model: ModelName, /, *, length: Integer | None = None, common: Common = COMMON) -> None:
    """Describe a model and the memory that it needs, without downloading its weights.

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
    row: Text = None,
    column: Text = None,
    top: Integer = 20,
    smallest: Flag = False,
    own: Flag = False,
    embedding: Literal["plain", "effective"] | None = None,
    no_divisors: Flag = False,
    distance: Integer | None = None,
    common: Common = COMMON,
) -> None:
    """Read a table from tokens to tokens off the weights, with no prompt.

    Parameters
    ----------
    kind
        bigram: what a token predicts with no head. ov: which logits a head raises when it reads a token.
        qk: which tokens it looks at from a token. trigram: those two together.
    heads
        Such as L9H9. With several, earliest first, each reads what the one before it wrote: by its
        values for ov, and for qk the last one by its keys.
    row
        Show only this token's row: the current token (bigram), the one that is read (ov, trigram) or the
        one that looks (qk).
    column
        Show only this token's column: the one predicted (bigram, ov) or looked at (qk).
    top
        How many entries to list.
    smallest
        List the most negative entries.
    own
        Say where each token's own entry ranks in its row.
    embedding
        Take a token as its plain embedding, or as what layer 0 makes of it (effective). The default is
        effective if the model has MLPs.
    no_divisors
        Do not let any norm divide by the size of its input.
    distance
        With rotary embeddings, how far the key is before the query. The default is 1.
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
    top: Integer | None = None,
    common: Common = COMMON,
) -> None:
    """Score how much each head's query, keys and values read of earlier heads, by the weights alone.

    Parameters
    ----------
    head
        Show only the pairs that this head is in.
    kind
        Show only Q, K or V: what is read by the query, the keys or the values.
    top
        How many to list. By default a table has 20, and JSON has them all.
    """
    common.show(common.load(model).compose(head, kind=kind, top=top))


def heads(
    model: ModelName,
    /,
    *,
    sort: str = "induction",
    top: Integer | None = None,
    seed: Integer = 0,
    common: Common = COMMON,
) -> None:
    """Score each head as an induction, previous-token, duplicate-token or copying head.

    Parameters
    ----------
    sort
        induction, previous, duplicate, copying, own_rank or name.
    top
        How many to list. By default a table has 20, and JSON has them all.
    seed
        The seed of the random tokens on which attention is measured.
    """
    common.show(common.load(model).heads(sort, top=top, seed=seed))


COMMANDS = (table, compose, heads, info)
