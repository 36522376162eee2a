"""The command that reads a stored run."""

from pathlib import Path

import pathsum
from pathsum.cli.options import Common, Flag


def open_(file: Path, /, *, json: Flag = False, figure: Path | None = None) -> None:
    """Show the results that run stored, with no need for the model or the prompts.

    Parameters
    ----------
    file
        The .parquet or .csv output of `run`, or the folder OUTPUT.partial of one that is unfinished.
    json
        Print one JSON object, not tables.
    figure
        Also draw the result, in an .svg, .png or .pdf file.
    """
    Common(json=json, figure=figure).show(pathsum.open_run(file))


COMMANDS = (open_,)
