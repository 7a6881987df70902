"""Date ticks for any CF calendar. Times are days since 1970."""

import math

from streampca.readers.labels.dates import compute_month_start, decode_days
from streampca.readers.labels.times import Attributes

_MAX_YEAR_STEPS, _MAX_DATE_STEPS = 6, 3  # per axis; full dates have longer labels than years
_DAY_SECONDS = 86_400
_MONTH_DAYS = 30.5
_MONTH_STEPS = (1, 2, 3, 4, 6)
_YEAR_STEPS = tuple(step * 10**power for power in range(7) for step in (1, 2, 5))
_SECOND_STEPS = (
    *(step * unit for unit in (1, 60) for step in (1, 2, 5, 10, 15, 30)),
    *(hours * 3600 for hours in (1, 2, 3, 6, 12, 24, 48, 72, 7 * 24, 14 * 24, 21 * 24)),
)


def format_date(days: float, attrs: Attributes, *, with_time: bool = False) -> str:
    text = str(
        decode_days(round(days * _DAY_SECONDS) / _DAY_SECONDS, attrs).isoformat(" ", "seconds")
    )
    return text if with_time else text.partition(" ")[0]


def _compute_month_ticks(start: float, end: float, attrs: Attributes) -> dict[float, str]:
    month_count = (end - start) / _MONTH_DAYS
    steps = [step for step in _MONTH_STEPS if month_count <= step * (_MAX_DATE_STEPS + 1)]
    steps += [12 * step for step in _YEAR_STEPS if month_count <= 12 * step * _MAX_YEAR_STEPS]
    first_month, last_month = (
        12 * date.year + date.month - 1
        for date in (decode_days(days, attrs) for days in (start, end))
    )
    step, ticks = steps[0], dict[float, str]()
    for month_index in range(math.ceil(first_month / step) * step, last_month + 1, step):
        year, month = divmod(month_index, 12)
        # The standard calendar has no year 0.
        if year and start <= (day := compute_month_start(month_index, attrs)):
            ticks[day] = f"{year:04}-{month + 1:02}" if step < 12 else str(year)
    return ticks


def compute_date_ticks(start: float, end: float, attrs: Attributes) -> dict[float, str]:
    """Return {days: label} for round dates from `start` to `end`, in the calendar of `attrs`."""
    seconds = (end - start) * _DAY_SECONDS
    step = next((step for step in _SECOND_STEPS if seconds <= step * _MAX_DATE_STEPS), None)
    if step is None:
        return _compute_month_ticks(start, end, attrs)
    step_days, ticks = step / _DAY_SECONDS, {}
    for index in range(math.ceil(start / step_days), math.floor(end / step_days) + 1):
        date, _, time = format_date(index * step_days, attrs, with_time=True).partition(" ")
        time_label = time if step < 60 else time[:-3]
        ticks[index * step_days] = date if step_days >= 1 else f"{date}\n{time_label}"
    return ticks
