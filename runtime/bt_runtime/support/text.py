"""Keep users' text as text, in spreadsheets and on terminals."""

from collections.abc import Collection, Sequence


def csv_cell(value: object) -> object:
    """Keep a spreadsheet from taking text for a formula."""
    is_formula = isinstance(value, str) and (value.lstrip().startswith(tuple("=+-@")) or value.startswith(("\t", "\r")))
    return f"'{value}" if is_formula else value


def printable(text: str) -> str:
    """Keep a name from breaking the line or steering the terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(table: Sequence[Sequence[str]], text_columns: Collection[int] = (0,)) -> str:
    """Lines for a terminal, with all other columns to the right."""
    rows = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [(cell.ljust if n in text_columns else cell.rjust)(widths[n]) for n, cell in enumerate(row)] for row in rows
    )
    return "".join("  ".join(row).rstrip() + "\n" for row in padded)
