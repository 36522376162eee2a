"""Commands about the paths of one prompt. `graph` also takes a file of them."""

from operator import methodcaller
from typing import Annotated, Any

from cyclopts import Parameter

from pathsum.cli.arguments import (
    Integer,
    LookedAt,
    Matching,
    ModelName,
    Output,
    Pairs,
    PromptOrFile,
    PromptText,
    Repeated,
    Tested,
    check_not_read,
    check_patterns,
    is_file,
    place,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.options import (
    EXPAND_FLAGS,
    FROZEN_FLAGS,
    ROW_FLAGS,
    VIEW_FLAGS,
    ExpandFlags,
    FrozenFlags,
    RowFlags,
    ViewFlags,
    file_of,
)
from pathsum.errors import PathsumError
from pathsum.files import check_output


def explain(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    top: Integer = 10,
    prove: Annotated[bool | None, Parameter(negative="--no-prove")] = None,
    test: Tested = False,
    matching: Matching = None,
    flags: ExpandFlags = EXPAND_FLAGS,
    common: Common = COMMON,
) -> None:
    """List the largest paths behind a prediction. Start here.

    With one prompt, they show which tokens were moved into the prediction, and by which heads. With
    --contrast or --blank, they show why it depends on the words that were changed. With --edit or
    --contrast-model, they show what an intervention or other weights change.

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
    ask = methodcaller("explain", top, prove=prove, matching=matching, test=test)
    common.show(flags.ask(common.load(model), prompt, ask))


def graph(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    top: Integer = 20,
    neurons: Integer = 0,
    groups: Repeated = (),
    test: Tested = False,
    output: Output = None,
    pairs: Pairs = None,
    flags: ExpandFlags = EXPAND_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    common: Common = COMMON,
) -> None:
    """Show the heads that matter most, each at its position, and what flows between them.

    Parameters
    ----------
    top
        How many nodes, besides the tokens. MLPs are among them with --mlp step or source.
    neurons
        Also show this many of the largest neurons, in place of whole MLPs.
    groups
        Draw some nodes as one, as in "name movers=L9H9,L9H6". Repeat for more. Give auto to
        group the nodes that have similar edges.
    output
        Write the graph as .dot for Graphviz, or as .json for networkx.
    """
    asked: dict[str, Any] = {
        "top": top,
        "neurons": neurons,
        "groups": groups_given(groups),
        "test": test,
    }
    if output:
        check_output(output, ".dot", ".json")
        check_not_read(output, prompt, *flags.dictionaries.labels)
    if flags.answer is not None and (output or common.figure):
        raise PathsumError(
            "--answer gives a graph for each token, and --output and --figure take one. For the "
            "graph of the whole answer, give it as --target."
        )
    result: Any
    if is_file(prompt):
        if flags.answer is not None or flags.whole.given or flags.query or flags.key:
            raise PathsumError(
                "--reply, --stretch, --context, --answer, --query, --key and --from are for one prompt."
            )
        file, loaded = file_of(prompt, flags), common.load(model)
        options = flags.path_options(loaded) | rows.options
        result = loaded.graph(file, pairs=pairs, **asked, **options)
    elif pairs is not None or rows != ROW_FLAGS:
        raise PathsumError("--pairs, --columns and --multi-token are for a file of prompts.")
    else:
        result = flags.ask(common.load(model), prompt, methodcaller("graph", **asked))
    if output:
        result.export(output)
    common.show(result)


def split(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    by: str = "head",
    top: Integer | None = None,
    test: Tested = False,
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
    - port: how it enters its last head, such as by the query, a key or a value
    - neuron: each neuron that it passes
    - feature: the feature of a --dictionary that it starts at
    - layer,position: the residual stream at each, which is the map of causal tracing

    Parameters
    ----------
    by
        One key, or two with a comma between them, such as head,token. Only position goes with
        neuron or feature.
    top
        Keep only this many of the largest rows.
    """
    check_patterns(matching)
    ask = methodcaller("split", by, matching=matching, top=top, test=test)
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
    flags: FrozenFlags = FROZEN_FLAGS,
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
    flags: ViewFlags = VIEW_FLAGS,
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
    source: LookedAt = None,
    top: Integer = 8,
    flags: ViewFlags = VIEW_FLAGS,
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


def groups_given(texts: tuple[str, ...]) -> dict[str, list[str]] | str | None:
    if not texts:
        return None
    if texts == ("auto",):
        return "auto"
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, equals, members = text.partition("=")
        if not equals or not members.strip():
            raise PathsumError(
                f'--groups is {text[:80]!r}, but it must be like "name movers=L9H9,L9H6", or else '
                "auto with no other."
            )
        groups.setdefault(name.strip(), []).append(members)
    return groups


COMMANDS = (explain, graph, split, tree, path, sum_, unit, swap, importance, attention)
