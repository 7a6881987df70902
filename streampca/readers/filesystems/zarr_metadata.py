"""The metadata documents of a Zarr store, read without listing any array's chunks."""

import json

from streampca.basics import BufferPool
from streampca.readers.filesystems.base import ByteRange, FileSystem

type Documents = dict[str, bytes]
"""The metadata files of one group or array, by file name."""

_FILE_NAMES = ("zarr.json", ".zarray", ".zgroup", ".zattrs", ".zmetadata")
_MAX_SEARCH_DEPTH = 4  # levels of plain directories that are searched for stores
_MALFORMED_ERRORS = (LookupError, TypeError, ValueError)


def is_array(documents: Documents) -> bool:
    """Return True if `documents` describe an array. Like zarr, prefer format 3 to format 2."""
    try:
        return bool(json.loads(documents["zarr.json"])["node_type"] == "array")
    except _MALFORMED_ERRORS:
        return ".zarray" in documents


def _list_consolidated_names(documents: Documents) -> list[str]:
    """Return the member names in a group's consolidated metadata. The rest may be stale."""
    try:
        if "zarr.json" in documents:
            return sorted(json.loads(documents["zarr.json"])["consolidated_metadata"]["metadata"])
        keys = json.loads(documents[".zmetadata"])["metadata"]
        return sorted({key.rpartition("/")[0] for key in keys} - {""})
    except _MALFORMED_ERRORS:
        return []


def _list_ome_levels(documents: Documents) -> list[str]:
    """Return the array paths of an OME-Zarr image. Such stores are seldom consolidated."""
    try:
        if "zarr.json" in documents:
            image = json.loads(documents["zarr.json"])["attributes"]["ome"]
        else:
            image = json.loads(documents[".zattrs"])
        return [level["path"] for level in image["multiscales"][0]["datasets"]]
    except _MALFORMED_ERRORS:
        return []


def read_store_documents(files: FileSystem, root: str) -> dict[str, Documents]:
    """Return the documents of each group and array at or below `root`, keyed by relative path."""
    documents_by_node: dict[str, Documents] = {}
    nodes, depth = [""], 0
    with BufferPool() as buffer_pool:
        while nodes:
            keys = [(node, name) for node in nodes for name in _FILE_NAMES]
            ranges = [ByteRange(files.join(files.join(root, node), name)) for node, name in keys]
            for (node, name), data in zip(keys, files.fetch(ranges, buffer_pool), strict=True):
                if data is not None:
                    documents_by_node.setdefault(node, {})[name] = bytes(data)
            children: list[str] = []
            for node in nodes:
                documents = documents_by_node.get(node, {})
                if is_array(documents) or not (documents or depth < _MAX_SEARCH_DEPTH):
                    continue
                if files.listable:
                    names = files.list_directories(files.join(root, node))
                    children += [f"{node}/{name}".lstrip("/") for name in names]
                elif not node:
                    names = _list_consolidated_names(documents) or _list_ome_levels(documents)
                    children += [name.lstrip("/") for name in names]
            nodes, depth = children, depth + 1
    return dict(sorted(documents_by_node.items()))
