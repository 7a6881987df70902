"""Verify that each cluster worker has this version of streampca, and can read the job's paths."""

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import streampca
from streampca.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client


def _find_unreadable_path(paths: list[str]) -> str | None:
    return next((path for path in paths if not os.access(path, os.R_OK)), None)


class WorkerChecks:
    """Checks each worker once, and again for each new path. A disconnected worker is skipped."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._checked_workers, self._paths = set[str](), list[str]()

    def _run_on[T](
        self, workers: Iterable[str], function: Callable[..., T], *arguments: object
    ) -> dict[str, T]:
        results = self._client.run(function, *arguments, workers=list(workers), on_error="ignore")
        return dict(results)

    def _require_version(self, workers: Iterable[str]) -> None:
        def get_version() -> str | None:  # pickled by value, so it runs without streampca
            try:
                return str(__import__("streampca").__version__)
            except ImportError:
                return None

        for worker, version in self._run_on(workers, get_version).items():
            if version != streampca.__version__:
                problem = f"has streampca {version}" if version else "does not have streampca"
                raise ClusterError(
                    f"Worker {worker} {problem}. Install {streampca.__version__} on every worker."
                )

    def _require_paths(self, workers: Iterable[str], paths: list[str]) -> None:
        results = self._run_on(workers, _find_unreadable_path, paths) if paths else {}
        for worker, path in results.items():
            if path:
                raise ClusterError(
                    f"Worker {worker} cannot see {path}. Every worker needs it at the same path."
                )

    def add_workers(self, workers: Iterable[str]) -> None:
        """Check the `workers` that have not been checked yet."""
        if new_workers := set(workers) - self._checked_workers:
            self._require_version(new_workers)
            self._require_paths(new_workers, self._paths)
            self._checked_workers |= new_workers

    def add_paths(self, workers: Iterable[str], paths: list[str]) -> None:
        """Require that `workers`, and any worker that joins later, can read `paths`."""
        self.add_workers(workers)
        self._require_paths(workers, paths)
        self._paths += paths
