"""Out-of-core PCA of files and arrays, within a memory budget."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from streampca.errors import (
    BudgetError,
    ClusterError,
    ConvergenceError,
    InputError,
    OptionError,
    OutputError,
    StorageError,
    StreamPCAError,
    StreamPCAWarning,
)

__version__ = "0.3.0"

if TYPE_CHECKING:
    from streampca import plots
    from streampca.api import fit, load, open, plan
    from streampca.dataset.dataset import Dataset
    from streampca.estimator import PCA
    from streampca.evaluation.result import Evaluation
    from streampca.model.accumulator import Accumulator
    from streampca.model.model import Model
    from streampca.model.plan import Plan

# Imported on first use, so that `import streampca` and `--help` are instant.
_MODULE_BY_NAME = {
    **dict.fromkeys(("fit", "load", "open", "plan"), "api"),
    "Accumulator": "model.accumulator",
    "Dataset": "dataset.dataset",
    "Evaluation": "evaluation.result",
    "Model": "model.model",
    "PCA": "estimator",
    "Plan": "model.plan",
}

__all__ = [
    "PCA", "Accumulator", "BudgetError", "ClusterError", "ConvergenceError", "Dataset",
    "Evaluation", "InputError", "Model", "OptionError", "OutputError", "Plan", "StorageError",
    "StreamPCAError", "StreamPCAWarning", "fit", "load", "open", "plan", "plots",
]  # fmt: skip


def create_instance(cls: str | type) -> object:
    """Return an uninitialized instance of `cls`, a public class's name or a subclass.

    Pickles call this function, so its name and signature must not change.
    """
    return object.__new__(__getattr__(cls) if isinstance(cls, str) else cls)


def reduce_instance(instance: object) -> tuple[object, ...]:
    """Implement `__reduce__` through `create_instance`, for a public class or a subclass."""
    cls = type(instance)
    is_public = cls.__name__ in _MODULE_BY_NAME and __getattr__(cls.__name__) is cls
    return create_instance, (cls.__name__ if is_public else cls,), instance.__getstate__()


def __getattr__(name: str) -> Any:
    if name == "plots":
        return import_module("streampca.plots")
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'streampca' has no attribute {name!r}")
    return getattr(import_module(f"streampca.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
