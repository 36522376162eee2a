"""Blocks as HTML, for notebooks and the page. All text is escaped, and no script is needed."""

from collections.abc import Iterable, Sequence
from html import escape

from pathsum.report.blocks import Block, Cell, Line, Table, cell_text, is_numeric
from pathsum.text import visible

# Inline, so that any number of results can share a notebook. `$` would otherwise start MathJax.
_WRAPPER = '<div class="tex2jax_ignore mathjax_ignore" style="font-variant-numeric:tabular-nums">'
_STYLES = {"plain": "", "heading": "font-weight:600;margin-top:1em", "note": "opacity:.7"}


def as_html(blocks: Iterable[Block]) -> str:
    parts = (_table(block) if isinstance(block, Table) else _line(block) for block in blocks)
    return f"{_WRAPPER}{''.join(parts)}</div>"


def _line(line: Line) -> str:
    pieces = [line.text] if isinstance(line.text, str) else line.text
    return f'<p style="margin:.3em 0;{_STYLES[line.style]}">{"&ensp;".join(map(_text, pieces))}</p>'


def _table(table: Table) -> str:
    sides = ["right" if is_numeric(table, n) else "left" for n in range(len(table.headers))]

    def row(cells: Sequence[Cell], tag: str = "td") -> str:
        style = "padding:.1em .5em;white-space:pre-wrap;text-align:"
        pairs = zip(sides, [*cells, *[None] * len(sides)], strict=False)
        return f"<tr>{''.join(_element(tag, style + side, cell) for side, cell in pairs)}</tr>"

    return (
        f'<table style="border-collapse:collapse"><thead>{row(table.headers, "th")}</thead>'
        f"<tbody>{''.join(map(row, table.rows))}</tbody>"
        f'<tfoot style="border-top:1px solid #8886">{"".join(map(row, table.footer))}</tfoot></table>'
    )


def _element(tag: str, style: str, cell: Cell) -> str:
    return f'<{tag} style="{style}">{_text(cell_text(cell))}</{tag}>'


def _text(text: str) -> str:
    # Right-to-left tokens must not reorder their neighbours.
    return f'<bdo dir="ltr">{escape(visible(text))}</bdo>'
