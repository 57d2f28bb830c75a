"""The report's counts as tables of text, which the terminal and the page both show."""

from collections.abc import Iterator
from typing import NamedTuple

from bt_export.evaluation.measures import COLUMNS, TITLES, Record
from bt_export.evaluation.scores import UNITS


class Table(NamedTuple):
    """Its first column names the rows."""

    header: list[str]
    rows: list[list[str]]


def percent(figure: Record) -> str:
    """A figure with its interval."""
    if figure["value"] is None:
        return "-"
    return "{:.1f} ({:.1f} to {:.1f})".format(*(100 * value for value in (figure["value"], *figure["bootstrap"])))


def headlines(models: dict[str, Record]) -> Iterator[Table]:
    """One for each unit that the data has: a row for each measure, and a column for each model."""
    for unit, title in UNITS.items():
        records = [model[unit] for model in models.values()]
        if records[0]:
            keys = [key for key in TITLES if any(key in record["all"] for record in records)]
            rows = [[TITLES[key], *(_in_full(record["all"].get(key)) for record in records)] for key in keys]
            yield Table([f"{title}: {records[0]['count']}", *models], rows)


def breakdowns(model: Record) -> Iterator[Table]:
    """One for each unit and split that has something to tell apart: a row for each part, and a column a measure."""
    for unit, title in UNITS.items():
        for split, parts in model[unit]["by"].items() if model[unit] else ():
            if parts and list(parts.values()) != [model[unit]["all"]]:
                keys = [key for key in COLUMNS if any(key in part for part in parts.values())]
                rows = [[name, *(_in_short(part.get(key)) for key in keys)] for name, part in parts.items()]
                yield Table([f"{title} by {split}", *(COLUMNS[key] for key in keys)], rows)


def _in_full(figure: Record | None) -> str:
    if figure is None:
        return "-"
    if "median" in figure:
        return "{:.2f} over {} (quartiles {:.2f} and {:.2f})".format(
            figure["median"], figure["count"], *figure["quartiles"]
        )
    return f"{figure['hits']} of {figure['count']}, {percent(figure).replace(' ', ' % ', 1)}"


def _in_short(figure: Record | None) -> str:
    if figure is None:
        return "-"
    return f"{figure['median']:.2f}" if "median" in figure else f"{figure['hits']}/{figure['count']}"
