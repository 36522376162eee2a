"""The command that draws the mechanism, for one prompt or a file of them."""

from operator import methodcaller
from typing import Any

from pathsum.cli.arguments import Integer, ModelName, Output, Repeated
from pathsum.cli.common import COMMON, Common
from pathsum.cli.many import (
    ROW_FLAGS,
    Pairs,
    PromptOrFile,
    RowFlags,
    check_not_read,
    file_of,
    is_file,
)
from pathsum.cli.options import EXPAND_FLAGS, ExpandFlags
from pathsum.errors import PathsumError
from pathsum.files import check_output


def graph(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    top: Integer = 20,
    neurons: Integer = 0,
    groups: Repeated = (),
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
    asked: dict[str, Any] = {"top": top, "neurons": neurons, "groups": _groups(groups)}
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
        if flags.answer is not None or flags.query or flags.key:
            raise PathsumError("--answer, --query, --key and --from are for one prompt.")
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


def _groups(texts: tuple[str, ...]) -> dict[str, list[str]] | str | None:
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
