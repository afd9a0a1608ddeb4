"""A table as Markdown, CSV or LaTeX. Text in a cell stays text in each of them."""

import csv
import dataclasses
import io
import re
from collections.abc import Callable, Sequence
from typing import Any

from longchar.data.tables import NUMBER
from longchar.terminal import printable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}"}
_LATEX |= {character: f"\\{character}" for character in "&%$#_{}"}


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns come in the order of first appearance, and empty ones are dropped."""

    rows: Sequence[dict[str, Any]]
    notes: Sequence[str] = ()
    decimals: int = 2

    def markdown(self) -> str:
        cells = self._cells(_escape_markdown)
        widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
        cells.insert(1, ["-" * width for width in widths])
        lines = ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells]
        notes = (_escape_markdown(printable(note)) for note in self.notes)
        return "\n\n".join(["\n".join(lines), *notes]) + "\n"

    def csv(self) -> str:
        cells = self._cells(escape_formula)
        csv.writer(output := io.StringIO(), lineterminator="\n").writerows(cells)
        return output.getvalue()

    def latex(self) -> str:
        """For the booktabs package."""
        cells = self._cells(lambda text: "".join(_LATEX.get(c, c) for c in text))
        header, *body = (" & ".join(row) + r" \\" for row in cells)
        lines = [rf"\begin{{tabular}}{{{'l' * len(cells[0])}}}", r"\toprule", header, r"\midrule"]
        lines += [*body, r"\bottomrule", r"\end{tabular}"]
        return "\n".join([*lines, *(f"% {printable(note)}" for note in self.notes)]) + "\n"

    def _cells(self, escape: Callable[[str], str]) -> list[list[str]]:
        def show(value: Any) -> str:
            if isinstance(value, str):
                return escape(printable(value))
            if isinstance(value, float):
                return f"{value:.{self.decimals}f}"
            return "" if value is None else str(value)

        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = [name for name in names if any(show(row.get(name)) for row in self.rows)]
        return [[*map(show, columns)], *([show(row.get(c)) for c in columns] for row in self.rows)]


def escape_formula(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula. A number is not one."""
    return text if NUMBER.fullmatch(text.strip()) else re.sub(r"^(?=\s*[=+\-@])", "'", text)


def _escape_markdown(text: str) -> str:
    # An underscore inside a word is plain text already.
    return re.sub(r"[\\`*\[\]<>|$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
