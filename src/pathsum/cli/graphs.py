"""The command that draws the mechanism, for one prompt or a file of them."""

from operator import methodcaller
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from pathsum.cli.experiments import ROW_FLAGS, PromptOrFile, RowFlags, prompts_of
from pathsum.cli.options import COMMON, EXPAND_FLAGS, Common, ExpandFlags, Flag, ModelName, Output
from pathsum.errors import PathsumError
from pathsum.files import check_output


def graph(
    model: ModelName,
    prompt: PromptOrFile,
    /,
    *,
    top: int = 20,
    neurons: int = 0,
    groups: Annotated[tuple[str, ...], Parameter(show_default=False)] = (),
    output: Output = None,
    pairs: Flag = False,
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
    pairs
        For a file: explain the difference between each prompt and the contrast in its row.
    """
    asked = {"top": top, "neurons": neurons, "groups": _groups(groups)}
    if output:
        check_output(output, ".dot", ".json")
    if flags.answer is not None and (output or common.figure):
        raise PathsumError(
            "--answer gives a graph for each token, and --output and --figure take one. Put the "
            "answer's first tokens in the prompt, and give the next as --target."
        )
    # Standard input can be read only once.
    file = None if prompt == "-" or flags.ids else prompts_of(prompt, None, flags)[0]
    result: Any
    if isinstance(file, Path):
        if flags.answer or flags.query or flags.key or flags.source:
            raise PathsumError("--answer, --query, --key and --from are for one prompt.")
        loaded = common.load(model)
        options: dict[str, Any] = asked | flags.options | rows.options
        options |= {"pairs": pairs, "mlp": flags.mlp, "layer": flags.layer}
        options["dictionary"] = flags.dictionaries.load(loaded)
        result = loaded.graph(file, **options)
    elif pairs or rows != ROW_FLAGS:
        raise PathsumError("--pairs, --columns and --multi-token are for a file of prompts.")
    else:
        result = flags.ask(common.load(model), prompt, methodcaller("graph", **asked))
    if output:
        result.export(output)
    common.show(result)


def _groups(texts: tuple[str, ...]) -> dict[str, list[str]] | str | None:
    if texts in ((), ("auto",)):
        return texts[0] if texts else None
    groups: dict[str, list[str]] = {}
    for text in texts:
        name, equals, members = text.partition("=")
        if not equals:
            raise PathsumError(
                f'--groups is {text[:80]!r}, but it must be like "name movers=L9H9,L9H6", or else '
                "auto with no other."
            )
        groups.setdefault(name.strip(), []).append(members)
    return groups
