"""Progress output when stderr is not a terminal."""

import itertools
import re

from streampca.execution import progress


def test_log_has_timestamps_and_omits_short_passes(monkeypatch, capsys):
    for tick_seconds, expected in (
        (0.1, ""),
        (2, r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d Pass 1: 5 MB in .*/s\n"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(progress.time, "monotonic", itertools.count(0, tick_seconds).__next__)
            log = progress.create_progress(True)
            log.start("Pass 1", 5e6), log.advance(5e6), log.finish(complete=True)
        assert re.fullmatch(expected.replace("5 MB", r"5(\.0)? MB"), capsys.readouterr().err)
