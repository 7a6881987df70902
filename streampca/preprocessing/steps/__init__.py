"""Find the steps in this package's modules, and create them from options or a saved model."""

import importlib
import pkgutil
from collections.abc import Iterator, Mapping

from streampca.basics import JsonValue
from streampca.options import Options
from streampca.preprocessing.base import FittedStep, SampleStep, Step, VectorReader


def _iter_step_types() -> Iterator[type[Step]]:
    for info in pkgutil.iter_modules(__path__, f"{__name__}."):
        for value in vars(importlib.import_module(info.name)).values():
            is_defined_here = isinstance(value, type) and value.__module__ == info.name
            if is_defined_here and issubclass(value, Step):
                yield value


_STEP_TYPES = sorted(_iter_step_types(), key=lambda step: step.order)
_SAMPLE_STEP_TYPES = [step for step in _STEP_TYPES if issubclass(step, SampleStep)]
if len({step.order for step in _STEP_TYPES}) < len(_STEP_TYPES):
    raise TypeError(f"Steps need distinct orders: { {s.__name__: s.order for s in _STEP_TYPES} }")
STEP_NAMES = frozenset(step.get_name() for step in _STEP_TYPES)
STEP_DESCRIPTIONS = {
    step.get_name().split()[0]: step.description for step in _STEP_TYPES if step.description
}
STEP_OPTIONS = tuple(step.option for step in _SAMPLE_STEP_TYPES)
"""The option of each `SampleStep`."""


def list_steps_to_fit(options: Options) -> list[type[Step]]:
    """Return the steps that `options` require to be fitted, in order."""
    return [step for step in _STEP_TYPES if step.find_fit_option(options)]


def create_steps(settings: Mapping[str, JsonValue]) -> tuple[SampleStep, ...]:
    """Return the sample steps that `settings` request: options, or a saved model's metadata."""
    return tuple(
        step(setting) for step in _SAMPLE_STEP_TYPES if (setting := settings.get(step.option))
    )


def get_step_settings(steps: tuple[SampleStep, ...]) -> dict[str, JsonValue]:
    """Return the settings from which `create_steps` creates `steps`."""
    disabled = {step.option: step.disabled_setting for step in _SAMPLE_STEP_TYPES}
    return disabled | {step.option: step.setting for step in steps}


def restore_fitted_steps(
    read_vector: VectorReader, metadata: Mapping[str, JsonValue]
) -> tuple[FittedStep, ...]:
    """Return the fitted steps of a saved model, in order."""
    step_types = (step for step in _STEP_TYPES if issubclass(step, FittedStep))
    return tuple(filter(None, (step.restore(read_vector, metadata) for step in step_types)))
