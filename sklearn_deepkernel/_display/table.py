"""A table with notes, as text and as HTML."""

import html
import textwrap
from collections.abc import Sequence

_WIDTH = 88
BEST, TIED = "*", "="
"""The marks of the best line, and of those that tie with it."""


class SummaryTable(str):
    """Text that shows as itself at a prompt, and as an HTML table in a notebook."""

    markup: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return self.markup

    def __reduce__(self) -> tuple[type[str], tuple[str]]:
        return str, (str(self),)


def tabulate(
    marks: Sequence[str], columns: dict[str, list[str]], notes: list[str], n_names: int = 1
) -> SummaryTable:
    """Lay out marked lines, whose first `n_names` columns are names and the rest figures."""
    rows = [tuple(columns), *zip(*columns.values(), strict=True)]
    table = SummaryTable(_as_text([" ", *marks], rows, notes, n_names))
    table.markup = _as_html([" ", *marks], rows, notes)
    return table


def _as_text(marks: list[str], rows: list[tuple[str, ...]], notes: list[str], n_names: int) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def aligned(mark: str, cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if index < n_names else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"{mark} {'  '.join(padded)}".rstrip()

    header, *body = map(aligned, marks, rows)
    rule = aligned(" ", ["-" * width for width in widths])
    wrapper = textwrap.TextWrapper(
        _WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return "\n".join([header, rule, *body, "", *map(wrapper.fill, notes)])


def _as_html(marks: list[str], rows: list[tuple[str, ...]], notes: list[str]) -> str:
    def row(mark: str, cells: tuple[str, ...], tag: str) -> str:
        style = ' style="font-weight: bold"' if mark == BEST else ""
        joined = "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in (mark, *cells))
        return f"<tr{style}>{joined}</tr>"

    body = "".join(row(mark, cells, "td") for mark, cells in zip(marks[1:], rows[1:], strict=True))
    # These classes stop MathJax from typesetting a name that has dollar signs.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<table><thead>{row(' ', rows[0], 'th')}</thead><tbody>{body}</tbody></table>"
        f"<p>{'<br>'.join(map(html.escape, notes))}</p></div>"
    )
