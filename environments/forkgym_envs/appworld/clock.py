"""Holds a process's clock at a task's time. Only AppWorld's virtual environment imports this."""

from typing import Any

import freezegun.api


class Clock:
    """Freezes time once, which patches every loaded module. Moving it then takes microseconds."""

    def __init__(self) -> None:
        self._frozen: Any = freezegun.freeze_time("2023-05-18 12:00").start()
        self._iso_time = ""

    def set(self, iso_time: str) -> None:
        if iso_time != self._iso_time:
            moment = freezegun.api.real_datetime.fromisoformat(iso_time)
            # This is what `move_to` does, after arithmetic that costs a new fork 40 pages.
            self._frozen.time_to_freeze = freezegun.api.convert_to_timezone_naive(moment)
            self._iso_time = iso_time
