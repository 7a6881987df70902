"""Report the progress of passes on stderr: as a bar on a terminal, and otherwise as log lines."""

import sys
import threading
import time

from streampca.basics import format_bytes

_LOG_INTERVAL_SECONDS = 10
_MIN_LOGGED_PASS_SECONDS = 1
_BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {rate_fmt}, {remaining} left"


class Progress:
    """The progress interface. This base class shows nothing."""

    def start(self, title: str, total_bytes: float) -> None:
        """Begin a pass that will process `total_bytes`."""

    def advance(self, byte_count: float) -> None:
        """Add `byte_count` processed bytes. Tasks call this concurrently."""

    def finish(self, *, complete: bool) -> None:
        """End the pass. `complete` is False if it failed or was interrupted."""


class _ProgressBar(Progress):
    def __init__(self) -> None:
        import tqdm

        self._lock, self._tqdm = threading.Lock(), tqdm.tqdm
        self._tqdm.monitor_interval = 0  # disables tqdm's monitor thread

    def start(self, title: str, total_bytes: float) -> None:
        style = {"unit": "B", "unit_scale": True, "leave": False, "bar_format": _BAR_FORMAT}
        self._bar = self._tqdm(desc=title, total=total_bytes, **style)

    def advance(self, byte_count: float) -> None:
        with self._lock:
            self._bar.update(min(byte_count, self._bar.total - self._bar.n))

    def finish(self, *, complete: bool) -> None:
        self._bar.close()


class _ProgressLog(Progress):
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def start(self, title: str, total_bytes: float) -> None:
        self._title, self._total_bytes, self._done_bytes = title, total_bytes, 0.0
        self._start_time = self._last_log_time = time.monotonic()

    def _log(self, status: str) -> None:
        self._last_log_time, timestamp = time.monotonic(), time.strftime("%Y-%m-%d %H:%M:%S")
        rate = format_bytes(self._done_bytes / max(self._last_log_time - self._start_time, 1e-6))
        print(f"{timestamp} {self._title}: {status}, {rate}/s", file=sys.stderr, flush=True)

    def advance(self, byte_count: float) -> None:
        with self._lock:
            self._done_bytes += byte_count
            now = time.monotonic()
            if now - self._last_log_time >= _LOG_INTERVAL_SECONDS and self._done_bytes:
                seconds_left = (now - self._start_time) * (self._total_bytes / self._done_bytes - 1)
                self._log(f"{self._done_bytes / self._total_bytes:.0%}, {seconds_left:.0f} s left")

    def finish(self, *, complete: bool) -> None:
        seconds = time.monotonic() - self._start_time
        if complete and seconds >= _MIN_LOGGED_PASS_SECONDS:
            self._log(f"{format_bytes(self._done_bytes)} in {seconds:.1f} s")


def create_progress(is_enabled: bool) -> Progress:
    if not is_enabled:
        return Progress()
    return _ProgressBar() if sys.stderr.isatty() else _ProgressLog()
