"""Commands about the paths of one prompt."""

from operator import methodcaller
from typing import Annotated

from cyclopts import Parameter

from pathsum.cli.arguments import (
    Integer,
    Matching,
    ModelName,
    PromptText,
    Source,
    check_patterns,
    place,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.graphs import graph
from pathsum.cli.options import (
    EXPAND_FLAGS,
    PROMPT_FLAGS,
    TARGET_FLAGS,
    ExpandFlags,
    PromptFlags,
    TargetFlags,
)


def explain(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    top: Integer = 10,
    prove: Annotated[bool | None, Parameter(negative="--no-prove")] = None,
    matching: Matching = None,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """List the largest paths behind a prediction. Start here.

    With one prompt, they show which tokens were moved into the prediction, and by which heads. With
    --contrast or --blank, they show why it depends on the words that were changed.

    In input@2 > L9H9@14, head 9 of layer 9 moves the token at position 2 to position 14. In a
    contrast, L9H9:Q, L9H9:K and L9H9:V say whether the change enters the head by its query, a key or
    a value.

    Parameters
    ----------
    top
        How many paths to list.
    prove
        Prove that the search missed no larger path, which is slower. By default this is done only
        where it is cheap.
    """
    check_patterns(matching)
    ask = methodcaller("explain", top, prove=prove, matching=matching)
    common.show(flags.ask(common.load(model), prompt, ask))


def split(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    by: str = "head",
    top: Integer | None = None,
    matching: Matching = None,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """Divide the target by head, token, layer, neuron or another property of a path.

    Each row comes with the pattern that sum takes to give its value. The keys for --by are:

    - head: the last head or MLP on a path, which is direct logit attribution
    - layer: the layer of that head or MLP
    - token: the token that a path starts at
    - source: what it starts from, such as a token embedding, a position embedding or a bias
    - order: how many heads it passes
    - through: each head that it passes, so the rows overlap
    - path: all of its steps, at any positions
    - port: whether it enters its last head by the query, a key or a value
    - neuron: each neuron that it passes
    - feature: the feature of a --dictionary that it starts at

    Parameters
    ----------
    by
        One key, or two with a comma between them, such as head,token. Only position goes with
        neuron or feature.
    top
        Keep only this many of the largest rows.
    """
    check_patterns(matching)
    ask = methodcaller("split", by, matching=matching, top=top)
    common.show(flags.ask(common.load(model), prompt, ask))


def tree(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    top: Integer = 20,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """Sort all paths into a few families by how they end, and add up each.

    Parameters
    ----------
    top
        The most families to show.
    """
    common.show(flags.ask(common.load(model), prompt, lambda paths: paths.tree(top)))


def path(
    model: ModelName,
    prompt: PromptText,
    path: str,
    /,
    *,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """Take one path apart: what it carries from each token, and which tokens it favours.

    Parameters
    ----------
    path
        Such as "input@2 > L9H9@14". Leave out positions to add up over them, as in L9H9 or
        "token > L0H8 > L9H9".
    """
    check_patterns(path)
    common.show(flags.ask(common.load(model), prompt, lambda paths: paths.path(path)))


def sum_(
    model: ModelName,
    prompt: PromptText,
    /,
    *patterns: str,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """Add up all the paths that match a pattern.

    A pattern describes whole paths, from where they start to their last step, with > between steps:

    - input is a position's embeddings and the biases added there. In patch it has no biases.
    - L9H9 is a head, L9-11H0-3 a range, head any head, M3 an MLP and M3N12 a neuron.
    - ... is any number of steps, and at the front it covers the start too.
    - (L9H9|L9H6) is either of two, and head{2} is two heads in a row.
    - @2 or @" Mary" after a step is its position, and :Q, :K or :V after a head is how a path enters.
    - not, and, or combine whole patterns.

    Parameters
    ----------
    patterns
        Such as "... > (L9H9|L9H6|L10H0)" or 'input@" Mary" > ...'.
    """
    check_patterns(*patterns)
    common.show(flags.ask(common.load(model), prompt, lambda paths: paths.sum(*patterns)))


def unit(
    model: ModelName,
    prompt: PromptText,
    unit: str,
    /,
    *,
    top: Integer = 8,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """Show where one neuron or feature fires, what feeds it, and what it feeds.

    Parameters
    ----------
    unit
        Such as M10N2326 (neuron 2326 of layer 10), M10N2326@14 or L8F12 (a feature of a --dictionary).
        With no position, it is taken where it matters most.
    top
        How many to list of those that feed it, and of those that it feeds.
    """
    check_patterns(unit)
    common.show(flags.ask(common.load(model), prompt, lambda paths: paths.unit(unit, top=top)))


def swap(
    model: ModelName,
    prompt: PromptText,
    old: Annotated[str, Parameter(allow_leading_hyphen=True)],
    new: Annotated[str, Parameter(allow_leading_hyphen=True)],
    /,
    *,
    top: Integer = 5,
    flags: TargetFlags = TARGET_FLAGS,
    common: Common = COMMON,
) -> None:
    """Change one token, and see how much of the real model's response a frozen run misses.

    The frozen run keeps the old prompt's attention patterns, norm divisors and MLP gates. The gap to
    the real model is divided among those three.

    Parameters
    ----------
    old
        The position to change, or the token that is there.
    new
        The token to put there, such as " Tom" with its space.
    top
        How many paths and heads to list.
    """
    paths = flags.expand(common.load(model), prompt)
    common.show(paths.swap(place(old), new, top=top))


def importance(
    model: ModelName,
    prompt: PromptText,
    /,
    *patterns: str,
    flags: PromptFlags = PROMPT_FLAGS,
    common: Common = COMMON,
) -> None:
    """Work out the loss on a text with only some of the paths kept.

    Parameters
    ----------
    patterns
        The paths to keep, one pattern at a time, as in sum. With none, it keeps the paths with no head,
        then those with up to one, and so on.
    """
    check_patterns(*patterns)
    paths = flags.expand(common.load(model), prompt)
    common.show(paths.importance(*patterns))


def attention(
    model: ModelName,
    prompt: PromptText,
    head: str,
    /,
    *,
    to: str | None = None,
    source: Source = None,
    top: Integer = 8,
    flags: PromptFlags = PROMPT_FLAGS,
    common: Common = COMMON,
) -> None:
    """Explain why a head looked at a token, by what wrote its query and its keys.

    Parameters
    ----------
    head
        Such as L9H9.
    to
        The position or token that does the looking. The default is the last.
    source
        The position or token that it looks at. The default is the one with most attention, other
        than BOS.
    top
        How many rows to list in each table.
    """
    paths = flags.expand(common.load(model), prompt)
    common.show(paths.attention(head, to=place(to), source=place(source), top=top))


COMMANDS = (explain, graph, split, tree, path, sum_, unit, swap, importance, attention)
