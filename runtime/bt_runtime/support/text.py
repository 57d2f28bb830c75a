"""Keep users' text as text, in spreadsheets and on terminals."""

import re
from collections.abc import Collection, Sequence

# Controls, line and paragraph breaks, what turns the direction of the text, and bytes that were no UTF-8.
_STEERING = re.compile("[\\x00-\\x1f\\x7f-\\x9f\\u2028-\\u202e\\u2066-\\u2069\\ud800-\\udfff]")


def csv_cell(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    """Keep a name from breaking the line or steering the terminal."""
    return _STEERING.sub(lambda found: ascii(found[0])[1:-1], text)


def aligned(table: Sequence[Sequence[str]], text_columns: Collection[int] = (0,)) -> str:
    """Lines for a terminal, with all other columns to the right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [(cell.ljust if n in text_columns else cell.rjust)(widths[n]) for n, cell in enumerate(row)] for row in rows
    )
    return "".join("  ".join(row).rstrip() + "\n" for row in padded)
