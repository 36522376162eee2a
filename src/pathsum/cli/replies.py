"""Commands about a whole reply: what it is, and where it came from."""

import json
import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from pathsum.cli.arguments import (
    Integer,
    ModelName,
    Output,
    PromptText,
    Text,
    context_of,
    with_flags,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.options import PROMPT_FLAGS, PromptFlags
from pathsum.errors import PathsumError
from pathsum.files import check_output
from pathsum.text import visible_lines


def generate(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    max_tokens: Integer = 128,
    flags: PromptFlags = PROMPT_FLAGS,
    common: Common = COMMON,
) -> None:
    """Print the model's reply, always taking the likeliest token.

    Parameters
    ----------
    max_tokens
        Stop after this many, if the model has not ended its reply.
    """
    from pathsum.questions.reply import unfinished
    from pathsum.questions.result import SCHEMA

    if common.figure:
        raise PathsumError("A reply is only text, so it has no figure. Leave out --figure.")
    reply = common.load(model).generate(flags.prompt(prompt), max_tokens, **flags.options)
    if common.json:
        facts = {"schema": SCHEMA, "text": reply, "ids": reply.ids, "finished": reply.finished}
        print(json.dumps(facts))
        return
    print(visible_lines(reply))
    if not reply.finished:
        print(with_flags(unfinished(reply, max_tokens)), file=sys.stderr)


def sources(
    model: ModelName,
    prompt: PromptText,
    /,
    *,
    context: Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)],
    answer: Text = None,
    pieces: Literal["sentences", "paragraphs", "lines", "documents"] = "sentences",
    check: Integer = 3,
    max_tokens: Integer = 128,
    output: Output = None,
    flags: PromptFlags = PROMPT_FLAGS,
    common: Common = COMMON,
) -> None:
    """Show which sentences of a context an answer came from, and through which heads.

    Write {context} in the prompt where the context goes. Otherwise it goes first.

    Parameters
    ----------
    context
        A text file, or - for standard input. Repeat it for several documents.
    answer
        The answer to explain. The default is the model's own reply.
    pieces
        What the context is cut into.
    check
        Really remove this many of the largest sources, one at a time, and measure the fall.
    max_tokens
        The longest reply.
    output
        Also write an interactive page, as an .html file.
    """
    file = output and check_output(output, ".html")
    text, documents = flags.prompt(prompt), context_of(context)
    result = common.load(model).sources(
        text, documents, answer, pieces=pieces, check=check, max_tokens=max_tokens, **flags.options
    )
    common.show(result)
    if file:
        result.save(file)
        print(f"Wrote {file}. Open it in a browser.", file=sys.stderr)


COMMANDS = (generate, sources)
