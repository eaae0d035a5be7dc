"""Formats tables as plain text, Markdown, LaTeX, HTML and CSV, and escapes user-supplied names in each."""

import html
import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich.cells import cell_len

from noisyrl.framework.reports.text import replace_unprintable
from noisyrl.framework.runs.files import report_read_errors

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}
_FORMULA_PREFIX = r"\s*[=+\-@']"  # the apostrophe too, so that reading can undo the escape


@dataclass(frozen=True)
class Table:
    """Formatted cells. The first `label_count` columns are left-aligned, and the others right-aligned."""

    title: str
    cells: pd.DataFrame
    label_count: int

    def to_text(self) -> str:
        rows = [list(map(replace_unprintable, row)) for row in self._list_rows()]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = [replace_unprintable(self.title)]
        for row in rows:
            gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
            padded = zip(row, gaps, self._get_alignments(), strict=True)
            lines.append("  ".join(cell + gap if align == "l" else gap + cell for cell, gap, align in padded).rstrip())
        return "\n".join(lines)

    def to_markdown(self) -> str:
        header, *body = [list(map(escape_markdown, row)) for row in self._list_rows()]
        rule = ["---" if align == "l" else "--:" for align in self._get_alignments()]
        lines = [f"| {' | '.join(row)} |" for row in (header, rule, *body)]
        return "\n".join([f"## {escape_markdown(self.title)}", "", *lines])

    def to_latex(self) -> str:
        """Return a `tabular` environment without a surrounding float. It requires booktabs."""
        header, *body = [" & ".join(map(escape_latex, row)) + r" \\" for row in self._list_rows()]
        begin = [f"% {replace_unprintable(self.title)}", rf"\begin{{tabular}}{{{self._get_alignments()}}}", r"\toprule"]
        return "\n".join([*begin, header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def to_html(self) -> str:
        def format_row(tag: str, cells: list[str]) -> str:
            styles = [f"text-align:{'left' if align == 'l' else 'right'}" for align in self._get_alignments()]
            styled = zip(map(html.escape, cells), styles, strict=True)
            return "<tr>" + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell, style in styled) + "</tr>"

        header, *body = self._list_rows()
        head = f"<caption>{html.escape(self.title)}</caption><thead>{format_row('th', header)}</thead>"
        return f"<table>{head}<tbody>{''.join(format_row('td', row) for row in body)}</tbody></table>"

    def _list_rows(self) -> list[list[str]]:
        return [list(self.cells.columns), *self.cells.to_numpy().tolist()]

    def _get_alignments(self) -> str:
        return ("l" * self.label_count).ljust(len(self.cells.columns), "r")


def escape_markdown(text: str) -> str:
    # An underscore inside a word, or a bracket that cannot begin a link, needs no escape.
    return re.sub(r"[\\`*|<>&~$#]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])", r"\\\g<0>", replace_unprintable(text))


def escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in replace_unprintable(text))
    escaped = re.sub(r"-(?=-)", "-{}", re.sub(r"(?<![\w.-])-(?=\d)", "$-$", escaped))
    return re.sub(r"^(?=\s*[\[*(])", "{}", escaped)  # otherwise parsed as an argument of the preceding command


def format_csv(frame: pd.DataFrame) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    safe = frame.map(lambda cell: f"'{cell}" if isinstance(cell, str) and re.match(_FORMULA_PREFIX, cell) else cell)
    return safe.to_csv(index=False, lineterminator="\n", float_format=lambda value: str(value).removesuffix(".0"))


def read_csv(file: Path) -> pd.DataFrame:
    """Invert `format_csv`. Cells are read as strings, which preserves agent names such as NA or 007."""
    with report_read_errors(file):
        cells = pd.read_csv(file, dtype=str, keep_default_na=False, sep=None, engine="python", encoding="utf-8-sig")
    cells = cells.fillna("").map(str.strip)
    return cells[(cells != "").any(axis="columns")].replace(f"^'(?={_FORMULA_PREFIX})", "", regex=True)
