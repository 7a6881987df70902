"""Parse references to vectors in separate files: FILE:NAME, or FILE."""

import os
import re

from streampca.dataset.vectors.label_files import is_label_file
from streampca.options import Options
from streampca.readers.filesystems.base import Location, is_url
from streampca.readers.filesystems.locations import locate

_INTEGER_OR_DATE_RANGE = re.compile(r"([-\d: ]|(?<=\d)T\d)+")
_VARIABLE_NAME = re.compile(r"(?!\d)[\w/#][^=&%]*")


def split_reference(text: str) -> tuple[str, str | None] | None:
    """Return the path and the name in FILE:NAME or FILE, or None if `text` has another form."""
    if _INTEGER_OR_DATE_RANGE.fullmatch(text):
        return None
    path, _, name = text.rpartition(":")
    if is_url(path) and "?" in path:
        has_one_array = path.partition("?")[0].lower().endswith((".npy", ".list"))
        if has_one_array or not _VARIABLE_NAME.fullmatch(name):
            return text, None
    # In a URL, a colon may also precede a port, or be part of the user info or the query.
    if path and not name.startswith("//") and not (is_url(path) and re.search(r"^\d+/|[@&]", name)):
        return path, name
    is_file = is_url(text) or is_label_file(text) or re.search(r"\.(npy|nc|h5|zarr)/?$", text)
    return (text, None) if is_file else None


def find_file_reference(text: str) -> tuple[str, str | None] | None:
    """Like `split_reference`, but also accept the path of an existing file with any suffix."""
    if is_label_file(text):
        return text, None
    return split_reference(text) or ((text, None) if os.path.isfile(text) else None)


def list_vector_paths(options: Options) -> list[str]:
    """Return the path or URL of every file that a vector option names, including label lists.

    `select` is not searched, because its names always refer to the input itself.
    """
    values = [options.select_samples, options.select_features, options.sample_weight]
    values += [options.feature_multiplier, options.center_by, options.color_by]
    values += options.regress_out or ()
    references = [find_file_reference(value) for value in values if isinstance(value, str)]
    return list(dict.fromkeys(reference[0] for reference in references if reference))


def get_vector_locations(options: Options) -> list[Location]:
    return [locate(path, options.storage_options) for path in list_vector_paths(options)]
