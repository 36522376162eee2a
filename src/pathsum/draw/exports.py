"""A result in other forms: text, HTML, a data frame, a figure or a file."""

import json
import os
import warnings
from collections.abc import Mapping
from functools import partial
from html import escape
from typing import Any

from pathsum.draw.blocks import as_html, as_text, reworded
from pathsum.draw.captions import without_folders
from pathsum.draw.figures import draw
from pathsum.errors import PathsumError, need_extra
from pathsum.files import FIGURES, check_output, replacing
from pathsum.questions.about import blocks_of
from pathsum.questions.result import Result


def text(result: Result) -> str:
    return as_text(blocks_of(result))


def notebook_html(result: Result) -> str:
    if result._page is None:
        return _tables(result)
    # In a frame of its own, so that several pages can share a notebook.
    return (
        '<iframe title="pathsum" style="width:100%;height:720px;border:0" allow="clipboard-write" '
        f'sandbox="allow-scripts allow-downloads" srcdoc="{escape(result._page)}"></iframe>'
    )


def _tables(result: Result) -> str:
    return as_html(reworded(blocks_of(result), partial(without_folders, result)))


def data_frame(result: Result) -> Any:
    pandas = need_extra("pandas", "frames", "A data frame")
    return pandas.json_normalize([dict(row) for row in result.to_dict()["rows"]])


def save(
    result: Result, path: str | os.PathLike[str], kind: str | None, options: Mapping[str, Any]
) -> None:
    file = check_output(path, ".html", ".json", *FIGURES)
    suffix = file.suffix.lower()
    if suffix not in FIGURES and (kind is not None or options):
        raise PathsumError(
            f"A kind and its options are for a figure, and {file} is none. Leave them out, or end "
            f"the name in {' or '.join(FIGURES)}."
        )
    with replacing(file) as temporary:
        if suffix == ".json":
            temporary.write_text(json.dumps(result.to_dict()), "utf-8")
        elif suffix == ".html":
            tables = f'<!doctype html><meta charset="utf-8">{_tables(result)}'
            temporary.write_text(result._page or tables, "utf-8")
        else:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
                figure = draw(result, kind, options)
                # The file keeps its caption, even where that is not drawn.
                about = {"Subject" if suffix == ".pdf" else "Description": figure.get_label()}
                figure.savefig(temporary, dpi=150, metadata=about)
