"""The interactive page, as a file or live."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pathsum.cli.arguments import Flag, Integer, ModelName, Output, PromptText, Repeated
from pathsum.cli.common import COMMON, Common
from pathsum.cli.options import CONTRAST_FLAGS, REPLY_FLAGS, ContrastFlags, ReplyFlags
from pathsum.cli.paths import groups_given
from pathsum.errors import PathsumError, check_count, need_extra
from pathsum.files import check_output, start_of

if TYPE_CHECKING:
    from pathsum.api import Expansion

_FIRST_PROMPT = "When Mary and John went to the store, John gave a drink to"


def view(
    model: ModelName,
    prompt: PromptText = "",
    /,
    *,
    output: Output = None,
    serve: Flag = False,
    port: Integer = 0,
    top: Integer = 30,
    groups: Repeated = (),
    flags: ContrastFlags = CONTRAST_FLAGS,
    whole: ReplyFlags = REPLY_FLAGS,
    common: Common = COMMON,
) -> None:
    """Make an interactive page of the paths: a file that works offline, or live with --serve.

    Parameters
    ----------
    output
        The .html file to write. The default is paths.html, unless another file has that name.
    serve
        Serve the page on this machine, so that it can ask new questions.
    port
        The port to serve on. With 0, a free one is taken.
    top
        How many paths to draw.
    groups
        Draw some nodes of the graph as one, as in "name movers=L9H9,L9H6". Repeat for more. The
        default is auto, which groups the nodes that have similar edges.
    """
    grouped = groups_given(groups) or "auto"
    if not serve:
        file = check_output(output or _default_output(), ".html")
        paths: Expansion
        if whole.given:
            paths = whole.expand(common.load(model), flags.prompt(prompt), flags.options)
        else:
            paths = flags.expand(common.load(model), prompt)
        result = paths.view(top, groups=grouped)
        result.save(file)
        print(f"Wrote {file}. Open it in a browser.", file=sys.stderr)
        if common.json or common.figure:
            common.show(result)
        return
    if output or flags.ids or flags.target[1:] or flags.versus[1:]:
        raise PathsumError("--serve takes text, one target and one versus, and writes no file.")
    if whole.given:
        raise PathsumError(
            "--serve shows a chat's reply by itself, and explains the token that you click. Give "
            "--chat, and leave out --reply, --stretch, --context and --max-tokens."
        )
    for module in ("starlette", "uvicorn"):
        need_extra(module, "serve", "Live mode")
    from pathsum.cli import server
    from pathsum.questions.view import MOST_RIBBONS

    check_count("top", top, MOST_RIBBONS)
    blank = ", ".join(flags.blank)
    if flags.blank[1:] and not server.is_positions(blank):
        raise PathsumError(
            "--serve takes one text to blank, or else positions, such as 2 and 5..7."
        )
    loaded = common.load(model)
    default = _FIRST_PROMPT if loaded._loaded.vocabulary.reads_text else "0"
    text = str(flags.prompt(prompt)) or default
    target, versus = "".join(flags.target), "".join(flags.versus)
    options = flags.options
    others = options["contrast"], blank, flags.metric, options["edit"]
    first = server.PageForm(text, target, versus, flags.mlp, *(each or "" for each in others))
    fixed = {key: value for key, value in options.items() if key not in server.PageForm._fields}
    if isinstance(chat := fixed["chat"], dict):
        first = first._replace(system=chat.pop("system", ""), opening=chat.pop("opening", ""))
    if os.path.isdir(name := fixed["contrast_model"] or ""):  # It would be read for each question.
        fixed["contrast_model"] = replace(common, revision=()).load(name)
    server.serve(lambda: server.Session(loaded, first, top, fixed, grouped), port)


def _default_output() -> Path:
    file = Path("paths.html")
    is_a_page = file.is_file() and b"<title>pathsum</title>" in start_of(file)
    if os.path.lexists(file) and not is_a_page:
        raise PathsumError(
            f"{file} is there already, and is not a page of pathsum's. Give --output a name."
        )
    return file


COMMANDS = (view,)
