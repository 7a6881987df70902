"""The input files that an updatable model has counted. See docs/model-format.md for the entries."""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from streampca.basics import Array
from streampca.covariance import incremental
from streampca.dataset.fingerprint import list_members
from streampca.dataset.input_array import InputArray
from streampca.errors import InputError, redact_url
from streampca.execution.runner import Runner
from streampca.model.updating.digest import Digest, DigestPass
from streampca.preprocessing.job import Job
from streampca.preprocessing.pipeline import Preprocessor
from streampca.readers.arrays.regions import may_overlap

Entry = dict[str, Any]


def get_row_range(entry: Entry) -> slice:
    return slice(entry["first_row"], entry["first_row"] + entry["rows"])


def build_row_mask(entries: list[Entry], row_count: int) -> Array:
    mask = np.zeros(row_count, bool)
    for entry in entries:
        mask[get_row_range(entry)] = True
    return mask


def get_content_key(entry: Entry) -> tuple[int, str]:
    return entry["rows"], entry["digest"]


def _get_location_key(entry: Entry) -> tuple[str, str, str]:
    return entry["path"], entry["dataset"], entry.get("view", "")


def _list_arrays(entry: Entry) -> list[tuple[str, str]]:
    """Return the path and dataset name of each stored array that `entry` reads."""
    members = entry.get("joined", [entry])
    return [(each["path"], each["dataset"]) for each in members if "path" in each]


def list_file_names(entry: Entry) -> list[str]:
    return list(dict.fromkeys(each["file"] for each in entry.get("joined", [entry])))


def create_digest_pass(entries: list[Entry], feature_count: int) -> DigestPass:
    return DigestPass(np.array([entry["first_row"] for entry in entries]), feature_count)


def store_digests(entries: list[Entry], digests: dict[int, Digest]) -> None:
    for entry in entries:
        digest = digests[entry["first_row"]]
        entry |= {"digest": f"{digest.total:016x}", "constant": digest.is_constant}


def compute_digests(runner: Runner, preprocessor: Preprocessor, entries: list[Entry]) -> None:
    """Read the rows of `entries` with the covariance pass's schedule, and store their digests."""
    if entries:
        schedule = incremental.plan_accumulation(runner.job, preprocessor, runner.resources)
        digest_pass = create_digest_pass(entries, runner.source.shape[1])
        store_digests(entries, runner.run(digest_pass, schedule, list(map(get_row_range, entries))))


def build_entries(job: Job, counted: Sequence[Entry] = ()) -> tuple[list[Entry], list[Entry]]:
    """Return an entry for each input of `job`, and those entries that still lack a digest.

    An input with the location and fingerprint of a `counted` entry reuses that entry's digest.
    """
    dataset, sample_mask = job.dataset, job.preprocessor.samples.selected.mask
    entries, unread = dataset.describe_inputs(), []
    by_version = {(_get_location_key(e), e["stamp"]): e for e in counted if e.get("stamp")}
    inputs = zip(entries, dataset.selected_inputs, dataset.fingerprints, strict=True)
    for entry, input_array, fingerprint in inputs:
        if not fingerprint.has_files or not entry["rows"]:
            continue
        source = input_array.source
        entry["path"] = redact_url(source.locations[0].path)
        members = list_members(input_array)
        for member_entry, member in zip(entry.get("joined", ()), members, strict=False):
            if member.source.locations:
                member_entry["path"] = redact_url(member.source.locations[0].path)
        if source.selection:
            entry |= {"view": source.selection, "footprint": source.view_region}
        entry["stamp"] = fingerprint.strict_digest if fingerprint.is_reliable else None
        selected = np.ones(0, bool) if sample_mask is None else sample_mask[get_row_range(entry)]
        entry["selection"] = 0 if selected.all() else zlib.crc32(selected.tobytes())
        if previous := by_version.get((_get_location_key(entry), entry["stamp"])):
            entry |= {"digest": previous["digest"], "constant": previous["constant"]}
        else:
            unread.append(entry)
    return entries, unread


def _create_changed_error(entry: Entry) -> InputError:
    return InputError(
        f"{' or '.join(list_file_names(entry))} has changed since it was counted. If it holds "
        "only new samples, give it another name; otherwise fit again."
    )


class InputManifest:
    """A copy of a model's entries, to which one update appends."""

    def __init__(self, counted: Sequence[Entry], runner: Runner) -> None:
        self.entries = [dict(entry) for entry in counted]
        self._runner = runner
        self._row_count = sum(entry["rows"] for entry in counted)
        self._by_location: dict[tuple[str, str, str], Entry] = {}
        self._by_content: dict[tuple[int, str], Entry] = {}
        self._by_array: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        self._distinct_duplicates: list[Entry] = []
        """For each counted entry that the update supplies again, the first input that does."""
        for entry in self.entries:
            self._index_entry(entry)

    def _index_entry(self, entry: Entry) -> None:
        if "path" in entry:
            self._by_location[_get_location_key(entry)] = entry
        if "digest" in entry:
            self._by_content[get_content_key(entry)] = entry
        for array in _list_arrays(entry):
            self._by_array[array].append(entry)

    def add_inputs(self) -> list[Entry]:
        """Append the job's new inputs. Return the entries of those that were counted already."""
        job = self._runner.job
        entries, unread = build_entries(job, self.entries)
        compute_digests(self._runner, job.preprocessor, unread)
        pairs = list(zip(entries, job.dataset.selected_inputs, strict=True))
        # Counted paths come first, so that a copy is compared with its original's digest.
        for entry, input_array in pairs:
            if "path" in entry and (counted := self._by_location.get(_get_location_key(entry))):
                if not self._is_unchanged(counted, entry, input_array):
                    raise _create_changed_error(entry)
                counted["stamp"] = entry["stamp"]
        duplicates, unmatched = [], {id(counted) for counted in self.entries}
        for entry, input_array in pairs:
            if (counted := self._find_counted(entry, input_array)) is None:
                self._append_entry(entry)
                continue
            if counted["selection"] != entry["selection"]:
                raise InputError(
                    f"{entry['file']} was counted with another select_samples. "
                    "Fit again on all of it."
                )
            duplicates.append(entry)
            if id(counted) in unmatched:
                unmatched.remove(id(counted))
                self._distinct_duplicates.append(entry)
        return duplicates

    def _is_unchanged(self, counted: Entry, entry: Entry, input_array: InputArray) -> bool:
        return get_content_key(counted) == get_content_key(entry)

    def _find_copied(self, entry: Entry, input_array: InputArray) -> Entry | None:
        return self._by_content.get(get_content_key(entry))

    def _find_counted(self, entry: Entry, input_array: InputArray) -> Entry | None:
        if "path" not in entry:
            return None
        if counted := self._by_location.get(_get_location_key(entry)):
            if get_content_key(counted) != get_content_key(entry):
                raise _create_changed_error(entry)
            return counted
        # Distinct constant inputs, such as two days without rain, can have the same digest.
        return None if entry["constant"] else self._find_copied(entry, input_array)

    def _append_entry(self, entry: Entry) -> None:
        for path, dataset_name in _list_arrays(entry):
            for counted in self._by_array[path, dataset_name]:
                if may_overlap(counted.get("footprint"), entry.get("footprint")):
                    raise InputError(
                        f"{' with '.join(list_file_names(entry))} may hold rows of {path} that "
                        "were counted already. Give only the rows that are new, or fit again."
                    )
        self.entries.append(appended := {**entry, "first_row": self._row_count})
        self._row_count += entry["rows"]
        self._index_entry(appended)
