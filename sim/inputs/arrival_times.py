"""Reads a trace's times of arrival: numbers, or dates as logs and spreadsheets write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

from ctaflow.sim.errors import InputError
from ctaflow.sim.inputs import values
from ctaflow.sim.inputs.columns import is_blank
from ctaflow.sim.inputs.files import located

_MOMENT = re.compile(
    r"(?:(?P<date>.{6,30}?)(?:,? +|t))?"
    r"(?P<hours>[01]?\d|2[0-3]):(?P<minutes>[0-5]\d):(?P<seconds>[0-6]\d(?:[.,]\d+)?) ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?"
)
_DATE_FORMATS = (
    *("%Y %m %d", "%m %d %Y", "%d %m %Y", "%m %d %y", "%d %m %y"),
    *("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y"),
)
_DAY_S = 86_400


def arrivals_s(path: str, name: str, cells: Sequence[tuple[int, object]], unit_s: float) -> list[float]:
    """Returns the seconds from any fixed moment, for cells given with their lines.

    Numbers are in `unit_s`.
    """
    are_moments = ":" in str(cells[0][1])
    dates, times_s = list[str | None](), []
    for line, cell in cells:
        with located(f"{path}, line {line}"):
            if is_blank(cell):
                raise InputError(f"the request has no {name}")
            date, time_s = _moment(name, cell) if are_moments else (None, values.number(name, cell) * unit_s)
            if dates and (date is None) != (dates[0] is None):
                raise InputError(f"{name} is {values.shown(cell)}: give every request a date, or none")
        dates.append(date)
        times_s.append(time_s)
    if dates[0] is None:
        return times_s
    with located(path):
        days = _days(name, list(dict.fromkeys(map(str, dates))))
    return [days[str(date)] * _DAY_S + time_s for date, time_s in zip(dates, times_s, strict=True)]


def _moment(name: str, cell: object) -> tuple[str | None, float]:
    """Returns the text of the date, if there is one, and the seconds since that day began in UTC."""
    if not (found := _MOMENT.fullmatch(values.tidy(cell))):
        raise InputError(
            f"{name} is {values.shown(cell)}, and needs hours, minutes and seconds. A spreadsheet saves "
            "only what it shows, so give its column the format yyyy-mm-dd hh:mm:ss.000"
        )
    hours = int(found["hours"]) % 12 + 12 * (found["half"] == "pm") if found["half"] else int(found["hours"])
    zone = 60 * int(found["zone_hours"] or 0) + int(found["zone_minutes"] or 0)
    minutes = 60 * hours + int(found["minutes"]) + (zone if found["sign"] == "-" else -zone)
    return found["date"], 60 * minutes + float(found["seconds"].replace(",", "."))


def _days(name: str, dates: Sequence[str]) -> dict[str, int]:
    """Returns each date's days after the first. Whether the day or the month leads only matters for those."""
    readings = set()
    for form in _DATE_FORMATS:
        with suppress(ValueError):
            days = [datetime.strptime(re.sub(r"\W+", " ", date).strip(), form).toordinal() for date in dates]
            readings.add(tuple(day - days[0] for day in days))
    if len(readings) != 1:
        fault = "could have the day or the month first" if readings else "are not all dates of one form"
        listed = ", ".join(map(repr, dates[:4]))
        raise InputError(f"the dates in {name}, such as {listed}, {fault}. Write them as 2023-11-16")
    return dict(zip(dates, readings.pop(), strict=True))
