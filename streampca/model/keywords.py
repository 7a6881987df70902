"""The keyword types, signatures and docstrings of public functions, from the declared options.

Static type checkers read `keywords.pyi` instead, which `python -m tests.options.keyword_stub`
generates from this module.
"""

import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Callable
from typing import TypedDict, get_args

from streampca.options import COMMAND_OPTIONS, FIELDS
from streampca.options.values import ComponentCount as ComponentCount

# The NumPy sections that follow "Other Parameters".
_LATER_SECTION = re.compile(
    r"(?m)^(Attributes|Returns|Yields|Raises|Warns|See Also|Notes|References|Examples)\n-+$|\Z"
)


def _create_keywords(class_name: str, command: str, *named_parameters: str) -> type:
    """Return a TypedDict of the options of `command`, except a function's `named_parameters`."""
    types = {}
    for name in COMMAND_OPTIONS[command]:
        if name not in named_parameters:
            accepted_type = FIELDS[name].parse.__annotations__["value"]
            types[name] = accepted_type | None if FIELDS[name].default is None else accepted_type
    return TypedDict(class_name, types, total=False)


OpenKeywords = _create_keywords("OpenKeywords", "open")
PlanKeywords = _create_keywords("PlanKeywords", "inspect", "n_components")
FitKeywords = _create_keywords("FitKeywords", "streampca.fit", "n_components")
EstimatorKeywords = _create_keywords("EstimatorKeywords", "PCA", "n_components", "missing")
AccumulatorKeywords = _create_keywords("AccumulatorKeywords", "Accumulator")
FinishKeywords = _create_keywords("FinishKeywords", "Accumulator.finish", "n_components")
UpdateKeywords = _create_keywords("UpdateKeywords", "Model.update")
EvaluateKeywords = _create_keywords("EvaluateKeywords", "Model.evaluate")
ToAnnDataKeywords = _create_keywords("ToAnnDataKeywords", "reconstruct")
ReconstructKeywords = _create_keywords("ReconstructKeywords", "Model.reconstruct")
TransformKeywords = _create_keywords("TransformKeywords", "Model.transform")


def _document_parameter(parameter: inspect.Parameter) -> str:
    declaration = FIELDS[parameter.name]
    type_name = re.sub(
        r"\b(collections\.abc|os)\.", "", inspect.formatannotation(parameter.annotation)
    )
    description = f"{declaration.help[0].upper()}{declaration.help[1:]}."
    if not isinstance(declaration.default, bool):
        description += f" Give {declaration.form}."
    body = textwrap.fill(description, 88, initial_indent="    ", subsequent_indent="    ")
    return f"{parameter.name} : {type_name}, default {parameter.default!r}\n{body}"


def expand_keywords[F: Callable[..., object]](target: F) -> F:
    """Expand `**options: Unpack[…]` in the signature and docstring of a function or class."""
    function = target.__init__ if isinstance(target, type) else target
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    *named_parameters, options = signature.parameters.values()
    (keyword_types,) = get_args(options.annotation)
    keywords = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=FIELDS[name].default,
            annotation=annotation,
        )
        for name, annotation in keyword_types.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=[*named_parameters, *keywords])
    docstring = inspect.cleandoc(target.__doc__ or "")
    offset = _LATER_SECTION.search(docstring).start()
    section = "\n".join(["Other Parameters", "-" * 16, *map(_document_parameter, keywords)])
    target.__doc__ = f"{docstring[:offset].rstrip()}\n\n{section}\n\n{docstring[offset:]}".strip()
    return target
