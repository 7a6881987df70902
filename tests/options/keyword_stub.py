"""Generate streampca/model/keywords.pyi. Run `python -m tests.options.keyword_stub`."""

import re
from annotationlib import type_repr
from pathlib import Path
from typing import is_typeddict

from streampca.model import keywords
from streampca.options import FIELDS

STUB_PATH = Path(keywords.__file__).with_suffix(".pyi")
HEADER = """\
# Generated from options/declarations.py by `python -m tests.options.keyword_stub`. Do not edit.
# fmt: off
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypedDict

from streampca.options.values import ComponentCount as ComponentCount
from streampca.options.values import DType, Scheduler, VectorLike

def expand_keywords[F: Callable[..., object]](target: F) -> F: ...
"""


def generate_stub():
    """Return the stub's text. Options that the same functions take share a base class."""
    classes = [value for value in vars(keywords).values() if is_typeddict(value)]
    fields_by_classes = {}
    for name in FIELDS:
        if owners := tuple(cls for cls in classes if name in cls.__annotations__):
            annotation = type_repr(owners[0].__annotations__[name])
            annotation = re.sub(r"\b(collections\.abc|os)\.", "", annotation)
            fields_by_classes.setdefault(owners, []).append(f"    {name}: {annotation}")
    lines = [HEADER]
    for index, fields in enumerate(fields_by_classes.values()):
        lines += [f"class _G{index}(TypedDict, total=False):", *fields]
    lines.append("")
    for cls in classes:
        bases = [f"_G{index}" for index, owners in enumerate(fields_by_classes) if cls in owners]
        lines.append(f"class {cls.__name__}({', '.join(bases)}): ...")
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    STUB_PATH.write_text(generate_stub())
