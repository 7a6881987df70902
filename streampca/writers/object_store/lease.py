"""A lease on a workspace, kept as a log of sequentially numbered objects.

Acquiring, committing and releasing each create the next entry, which only one job can do. A job
whose lease expired and was taken over therefore cannot commit, however long it was suspended.
"""

import contextlib
import itertools
import json
import logging
import threading
import time
import uuid
from contextvars import copy_context
from typing import NamedTuple

from streampca.errors import StorageError
from streampca.tuning import get_tuning
from streampca.writers.object_paths import ObjectPath

LEASE_DIRECTORY = "claims"
_HEARTBEATS_PER_TIMEOUT = 10
_POLLS_PER_TIMEOUT = 30


class LeaseEntry(NamedTuple):
    """One entry of the log. The field names are its JSON keys."""

    number: int = 0
    holder: str = ""
    """The token of the job that wrote it."""
    released: bool = True
    commit: str | None = None
    """The name of the last commit's manifest, which is removed once it has been applied."""


def _read_entry(directory: ObjectPath, sequence_number: int) -> LeaseEntry | None:
    data = (directory / str(sequence_number)).read_if_exists()
    try:
        return None if data is None else LeaseEntry(**json.loads(data))
    except ValueError, TypeError:  # A store with real directories exposes partly written files.
        return LeaseEntry(sequence_number, "unknown", released=False)


def read_last_entry(workspace: ObjectPath) -> LeaseEntry:
    directory = workspace / LEASE_DIRECTORY
    numbers = [int(path.name) for path in directory.iterdir() if path.name.isdecimal()]
    return (_read_entry(directory, max(numbers)) if numbers else None) or LeaseEntry()


class Lease:
    def __init__(self, workspace: ObjectPath) -> None:
        self._workspace, self._directory = workspace, workspace / LEASE_DIRECTORY
        self.token = uuid.uuid4().hex
        self.entry = LeaseEntry()
        """The last entry that this job wrote."""
        self._stop_event = threading.Event()
        self._heartbeat_thread = threading.Thread(
            target=self._send_heartbeats, daemon=True, context=copy_context()
        )

    def _get_heartbeat_path(self, holder: str) -> ObjectPath:
        return self._directory / f"pulse-{holder}"

    def _send_heartbeats(self) -> None:
        for count in itertools.count():
            if self._stop_event.wait(get_tuning().lease_timeout_seconds / _HEARTBEATS_PER_TIMEOUT):
                return
            with contextlib.suppress(StorageError, OSError):  # The next heartbeat may succeed.
                if self.is_held():
                    self._get_heartbeat_path(self.token).write_bytes(b"%d" % count)

    def _wait_for_heartbeat(self, entry: LeaseEntry, output_name: object) -> bool:
        """Return True if the holder's heartbeat changes in time. Clocks are not compared."""
        timeout, path = get_tuning().lease_timeout_seconds, self._get_heartbeat_path(entry.holder)
        initial_value, deadline = path.read_if_exists(), time.monotonic() + timeout
        logging.getLogger("streampca").warning(
            "Another job holds the lease on %s. Waiting up to %g s for its heartbeat.",
            output_name,
            timeout,
        )
        while time.monotonic() < deadline:
            time.sleep(timeout / _POLLS_PER_TIMEOUT)
            if path.read_if_exists() != initial_value:
                return True
        return False

    def _append_entry(
        self, previous: LeaseEntry, commit: str | None, *, released: bool = False
    ) -> bool:
        entry = LeaseEntry(previous.number + 1, self.token, released, commit)
        path = self._directory / str(entry.number)
        if not path.create_exclusively(json.dumps(entry._asdict()).encode()):
            return False
        # The number is also free after another job has used it, finished and removed the log.
        if previous.number and _read_entry(self._directory, previous.number) != previous:
            path.unlink()
            return False
        self.entry = entry
        return True

    def acquire(self, output_name: object) -> bool:
        """Return False if a running job holds the lease. `output_name` is for the log message."""
        observed = read_last_entry(self._workspace)
        if not observed.released and self._wait_for_heartbeat(observed, output_name):
            return False
        # A job that finished during the wait has removed the log.
        if (latest := read_last_entry(self._workspace)) != observed and not latest.released:
            return False
        if is_acquired := self._append_entry(latest, latest.commit):
            self._heartbeat_thread.start()
        return is_acquired

    def is_held(self) -> bool:
        entry = self.entry
        is_last = _read_entry(self._directory, entry.number + 1) is None
        return is_last and _read_entry(self._directory, entry.number) == entry

    def commit(self, manifest_name: str) -> bool:
        """Commit `manifest_name`. Return False if another job has taken over the lease."""
        return self.is_held() and self._append_entry(self.entry, manifest_name)

    def stop_heartbeat(self) -> None:
        self._stop_event.set()
        self._heartbeat_thread.join()

    def release(self) -> None:
        """Let the next job resume from this workspace without waiting for the timeout."""
        self.stop_heartbeat()
        self._append_entry(self.entry, self.entry.commit, released=True)

    def remove_log(self) -> None:
        """Delete the entries in order, so that no number is free while its predecessor exists."""
        self.stop_heartbeat()
        for path in self._directory.iterdir():
            if not path.name.isdecimal():
                path.unlink()
        for sequence_number in range(1, self.entry.number + 1):
            (self._directory / str(sequence_number)).unlink()
