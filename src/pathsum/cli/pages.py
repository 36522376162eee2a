"""The interactive page, as a file or live."""

import sys
from pathlib import Path

from pathsum.cli.options import (
    COMMON,
    TARGET_FLAGS,
    Common,
    Flag,
    ModelName,
    Output,
    PromptText,
    TargetFlags,
)
from pathsum.errors import PathsumError, check_count, need_extra
from pathsum.files import check_output

_FIRST_PROMPT = "When Mary and John went to the store, John gave a drink to"


def view(
    model: ModelName,
    prompt: PromptText = "",
    /,
    *,
    output: Output = None,
    serve: Flag = False,
    port: int = 0,
    top: int = 30,
    flags: TargetFlags = TARGET_FLAGS,
    common: Common = COMMON,
) -> None:
    """The interactive page: one file that works offline, or live with --serve.

    Parameters
    ----------
    output
        The .html file to write. The default is paths.html.
    serve
        Serve the page on this machine, so that it can ask new questions.
    port
        The port to serve on. With 0, a free one is taken.
    top
        How many paths to draw.
    """
    if not serve:
        file = check_output(output or Path("paths.html"), ".html")
        result = flags.expand(common.load(model), prompt).view(top)
        result.save(file)
        print(f"Wrote {file}. Open it in a browser.", file=sys.stderr)
        if common.json or common.figure:
            common.show(result)
        return
    if output or flags.ids or flags.target[1:] or flags.versus[1:]:
        raise PathsumError("--serve takes text, one target and one versus, and writes no file.")
    for module in ("starlette", "uvicorn"):
        need_extra(module, "serve", "Live mode")
    from pathsum.answers.view import MOST_RIBBONS
    from pathsum.cli import server

    check_count("top", top, MOST_RIBBONS)
    loaded = common.load(model)
    default = _FIRST_PROMPT if loaded._loaded.vocabulary.reads_text else "0"
    text = str(flags.prompt(prompt)) or default
    first = {"prompt": text, "target": "".join(flags.target), "versus": "".join(flags.versus)}
    options = {key: value for key, value in flags.options.items() if key not in first}
    server.serve(lambda: server.Session(loaded, first | {"mlp": flags.mlp}, top, options), port)


COMMANDS = (view,)
