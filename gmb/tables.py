"""Format a table as CSV, Markdown, LaTeX, plain text or Excel, with user text escaped."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tabulate import tabulate

Cell = str | int | float | None

_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "|": r"\textbar{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "τ": r"$\tau$",
    "α": r"$\alpha$",
    "σ": r"$\sigma$",
    "×": r"$\times$",
    "±": r"$\pm$",
    "²": "$^2$",
}


@dataclass(frozen=True)
class Table:
    """Rows that all have the same keys."""

    rows: Sequence[Mapping[str, Cell]]

    def drop_columns(self, *columns: str) -> Table:
        return Table([{name: cell for name, cell in row.items() if name not in columns} for row in self.rows])

    def get_numeric_column(self, column: str) -> list[float | None]:
        """Return a column's values, with None in place of text."""
        return [None if isinstance(cell := row[column], str) else cell for row in self.rows]

    def to_csv(self) -> str:
        buffer = io.StringIO()
        csv.writer(buffer, lineterminator="\n").writerows(self._format_cells(_escape_formula, "", ".10g"))
        return buffer.getvalue()

    def to_markdown(self) -> str:
        return self._tabulate("pipe", _escape_markdown, "") + "\n"

    def to_latex(self) -> str:
        """Format as a `tabular`, which needs the booktabs package."""
        # tabulate's booktabs format applies its own escaping, which misses brackets and Greek letters.
        header, *body = (" & ".join(cells) + r" \\" for cells in self._format_cells(_escape_latex, "--"))
        columns = "".join(alignment[0] for alignment in self._get_alignments())
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body, r"\bottomrule"]
        return "\n".join([*lines, "\\end{tabular}\n"])

    def to_text(self) -> str:
        """Format for a terminal, without control characters."""
        return self._tabulate("plain", lambda text: "".join(filter(str.isprintable, text)), "-")

    def _tabulate(self, table_format: str, escape: Callable[[str], str], missing_text: str) -> str:
        header, *body = self._format_cells(escape, missing_text)
        return tabulate(body, header, table_format, disable_numparse=True, colalign=self._get_alignments())

    def _get_alignments(self) -> list[str]:
        return ["left" if any(isinstance(row[name], str) for row in self.rows) else "right" for name in self.rows[0]]

    def _format_cells(
        self, escape: Callable[[str], str], missing_text: str, float_format: str = ".2f"
    ) -> list[list[str]]:
        """Return the header and the rows as strings."""

        def format_cell(cell: Cell) -> str:
            if cell is None:
                return missing_text
            if isinstance(cell, str):
                return escape(cell)
            return format(cell, float_format) if isinstance(cell, float) else str(cell)

        return [list(map(format_cell, cells)) for cells in (self.rows[0], *(row.values() for row in self.rows))]


def build_excel_workbook(tables: Mapping[str, Table]) -> bytes:
    """Return an .xlsx file with one worksheet per table."""
    from xlsxwriter import Workbook

    file = io.BytesIO()
    with Workbook(file, {"in_memory": True}) as book:
        header_format = book.add_format({"bold": True, "text_wrap": True})
        float_format = book.add_format({"num_format": "#,##0.00"})
        for name, table in tables.items():
            worksheet = book.add_worksheet(name)
            worksheet.add_write_handler(str, type(worksheet).write_string)  # never as a formula or link
            worksheet.write_row(0, 0, table.rows[0], header_format)
            for row_index, row in enumerate(table.rows, 1):
                for column, cell in enumerate(row.values()):
                    worksheet.write(row_index, column, cell, float_format if isinstance(cell, float) else None)
            worksheet.freeze_panes(1, 0)
            worksheet.autofit()
    return file.getvalue()


def _escape_formula(text: str) -> str:
    text = " ".join(text.splitlines())  # a lone carriage return would start a row of its own
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return " ".join(text.split()).translate(str.maketrans(_LATEX_ESCAPES))
