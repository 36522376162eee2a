"""The commands that ask the same questions of a file of prompts, and read what that stored."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import pathsum
from pathsum.cli.arguments import (
    Flag,
    Integer,
    Matching,
    ModelName,
    Output,
    Pairs,
    Repeated,
    Scheduler,
    Words,
    check_patterns,
    place,
)
from pathsum.cli.common import COMMON, Common
from pathsum.cli.options import PATH_FLAGS, ROW_FLAGS, PathFlags, RowFlags, file_of


def run(
    model: ModelName,
    file: Path,
    /,
    *,
    by: str | None = None,
    sums: Annotated[Words, Parameter(name="--sum")] = (),
    top: Integer | None = None,
    mean_top: Integer | None = None,
    output: Output = None,
    scheduler: Scheduler = None,
    pairs: Pairs = None,
    matching: Matching = None,
    flags: PathFlags = PATH_FLAGS,
    rows: RowFlags = ROW_FLAGS,
    common: Common = COMMON,
) -> None:
    """Average splits, sums and the largest paths over a file of prompts.

    Repeat --revision to follow them through training.

    Parameters
    ----------
    file
        CSV, TSV, JSON, JSON Lines or plain text.
    by
        One or two keys, as in split. With no --by, --sum, --top or --mean-top, it is head.
    sums
        A pattern, as in sum. Repeat it for more.
    top
        Find this many of each prompt's largest paths, and list those that recur.
    mean_top
        List this many paths whose means over all prompts are largest.
    output
        A .parquet or .csv file for every prompt's rows. The same command resumes a stopped run.
    """
    check_patterns(matching, *sums)
    file = file_of(file, flags)
    first = replace(common, revision=common.revision[:1]).load(model)
    result = first.run(
        file,
        by=by,
        sums=sums,
        top=top,
        mean_top=mean_top,
        output=output,
        revisions=common.revision if len(common.revision) > 1 else (),
        client=scheduler,
        pairs=pairs,
        matching=matching,
        query=flags.query,
        key=flags.key,
        source=place(flags.source),
        **flags.path_options(first),
        **rows.options,
    )
    common.show(result)


def open_(
    file: Path, /, *, json: Flag = False, figure: Path | None = None, figure_option: Repeated = ()
) -> None:
    """Show the results that run stored, with no need for the model or the prompts.

    Parameters
    ----------
    file
        The .parquet or .csv output of `run`, or the folder OUTPUT.partial of one that is unfinished.
    json
        Print one JSON object, not tables.
    figure
        Also draw the result, in an .svg, .png or .pdf file.
    figure_option
        A setting for --figure, such as top=30, kind=bars or caption=false. Repeat for more.
    """
    common = Common(json=json, figure=figure, figure_option=figure_option)
    common.show(pathsum.open_run(file))


COMMANDS = (run, open_)
