"""The command line. It imports torch only once a command has something to compute."""

import gc
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from cyclopts import App, CycloptsError, Parameter, UnknownOptionError

import pathsum
from pathsum.cli import experiments, models, pages, paths, replies, runs
from pathsum.cli.arguments import with_flags
from pathsum.errors import OUT_OF_MEMORY, PathsumError, is_out_of_memory
from pathsum.text import visible_lines

_HELP = """A transformer's prediction as an exact sum of end-to-end paths.

A path starts at a token, passes through some attention heads, and ends at the target, which is
usually a logit. In input@2 > L9H9@14, head 9 of layer 9 moves the token at position 2 to position 14.
Start with explain.

Give one prompt to see which tokens were moved into a prediction, and by which heads. Attention
patterns, norm divisors and MLP gates (how far each neuron is on) are then held as they were: a
frozen run. It cannot show what works by changing those.

Add --contrast, the prompt with some words changed, to see why the prediction depends on those words.
Nothing is held, so paths also show what steers attention. What the two prompts share is on no path.
In the same way, --edit explains what an ablation changes, and --contrast-model what a fine-tune does.

For a whole reply, sources shows which sentences of a context it came from, and --reply makes it the
target of the other commands.

A path's value is an exact share of what was measured. To see what the model would do without it,
use patch. The error under a table shows that the paths add up to the total. It does not show how
many digits are right: for that, compare with --dtype float64.
"""
app = App(
    name="pathsum",
    help=_HELP,
    help_format="markdown",  # Unlike plain text, it joins the lines of a docstring.
    version=pathsum.__version__,
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
_CONTRAST_FLAGS = ("--contrast", "--blank", "--metric", "--edit", "--contrast-model")
_COMMANDS: tuple[Callable[..., None], ...] = (
    *paths.COMMANDS,
    *pages.COMMANDS,
    *replies.COMMANDS,
    *experiments.COMMANDS,
    *runs.COMMANDS,
    *models.COMMANDS,
)
for order, command in enumerate(_COMMANDS):
    app.command(command, name=command.__name__.rstrip("_"), sort_key=order)


def run(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and give its exit status."""
    try:
        app(arguments, exit_on_error=False, print_error=False)
        sys.stdout.flush()
    except CycloptsError as error:
        return _fail(_usage_message(error))
    except PathsumError as error:
        return _fail(with_flags(str(error)))
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        return _fail(OUT_OF_MEMORY)
    except BrokenPipeError:
        # The reader, such as `head`, has all it wants. Python would complain again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _fail(f"{error.filename or 'The output'} cannot be used: {error.strerror}.")
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Importing torch makes a great many objects, and none of them is garbage.
    gc.set_threshold(200_000)
    status = run()
    gc.freeze()
    sys.exit(status)


def _usage_message(error: CycloptsError) -> str:
    command = "".join(error.command_chain or ())
    if isinstance(error, UnknownOptionError):
        flag = (error.token.keyword or error.token.value).partition("=")[0]
        if flag == "--edit" and command == "patch":
            return (
                "patch takes its sites with no flag. To explain one, give it to explain as --edit."
            )
        if command == "sources" and flag in (*_CONTRAST_FLAGS, "--target"):
            return (
                f"sources takes no {flag}. It explains the log-probability of the reply, or of "
                "--answer, against the same prompt with no context."
            )
        if flag in ("--reply", "--stretch", "--context"):
            return (
                f"{command} takes no {flag}. The commands that do are explain, graph, split, tree, "
                "path, sum, unit and view. Elsewhere, give the text that generate prints as --target."
            )
        if flag in _CONTRAST_FLAGS and command in ("circuit", "neurons"):
            return f"{command} takes no {flag}. It compares prompts: give --contrast or --blank."
        if flag in _CONTRAST_FLAGS:
            return (
                f"{command} takes no {flag}. The commands that explain a contrast are explain, graph, "
                "split, tree, path, sum, unit, view and run. For a change in attention, give explain "
                "--query or --key."
            )
    return f"{error} See {f'pathsum {command}'.strip()} --help."


def _fail(message: str) -> int:
    print("pathsum:", visible_lines(message), file=sys.stderr)
    return 2
