"""Choose and weight an update's samples as the fit did, or raise `OptionError`."""

import re

from streampca.blocks.moments import SampleCount
from streampca.dataset.dataset import Dataset
from streampca.dataset.indexing.selectors import Vector, parse_item_selector
from streampca.dataset.vectors.vector_files import split_reference
from streampca.errors import OptionError
from streampca.model.new_data import open_new_data
from streampca.model.state.fit import Fit
from streampca.options import Options, spelling
from streampca.preprocessing.job import Job

_SAMPLE_VECTORS = ("sample_weight", "select_samples")
_ERROR_HINTS = {
    "sample_weight": "for the new samples too. A vector of ones leaves them unweighted.",
    "select_samples": "for the new samples too. The range : takes all of them.",
}


def _create_reapply_error(option: str, reason: str) -> OptionError:
    name = spelling.format_option(option)
    return OptionError(
        f"The model was fitted with {name}, {reason} Give {name} {_ERROR_HINTS[option]}"
    )


def _find_vector_name(fit: Fit, option: str) -> str | None:
    """Return the name of the fit's vector in its own data, or None if `option` needs no value."""
    recorded = fit.history.options.get(option)
    if recorded is None or recorded.startswith("<"):  # an array is recorded by its type
        counts = fit.sample_count
        if option == "sample_weight" and counts != SampleCount.from_weights(counts.count, None):
            raise _create_reapply_error(option, "and does not store the weights.")
        if recorded in ("<Series>", "<DataArray>", "<DataFrame>"):
            raise _create_reapply_error(option, "and does not store that vector.")
        return None
    if split_reference(recorded):
        raise _create_reapply_error(option, f"from the separate file {recorded}.")
    is_name = option == "sample_weight" or isinstance(parse_item_selector(option, recorded), Vector)
    return str(recorded) if is_name else None


def _find_sample_filters(fit: Fit) -> dict[str, object]:
    """Return the fit's `select` entries on vectors of the samples, such as time.season=DJF.

    An entry on a sample axis itself, such as time=1981:2010, describes only the fitted data.
    """
    readings = fit.reading.variables or [fit.reading]
    excluded = {"time", *fit.reading.sample_names}
    excluded.update(name for reading in readings for name in reading.select or ())
    return {
        name: selector
        for name, selector in (fit.history.options.get("select") or {}).items()
        if name not in excluded and not re.fullmatch(r"sample(_\d+)?", name)
    }


def open_update(fit: Fit, data: object, options: Options) -> Job:
    """Open `data` with the fit's named weights, mask and filters, where `options` give none."""
    defaults = data.options if isinstance(data, Dataset) else options
    names = {
        option: name
        for option in _SAMPLE_VECTORS
        if fit.accumulated
        and getattr(options, option) is None
        and getattr(defaults, option) is None
        and (name := _find_vector_name(fit, option))
    }
    select = _find_sample_filters(fit) | (options.select or defaults.select or {})
    options = options.replace(**names, select=select or None, scale=fit.history.options["scale"])
    try:
        return open_new_data(fit, data, options).with_all_features()
    except OptionError as error:
        for option in names:
            if option in str(error):
                raise _create_reapply_error(option, f"which cannot be reapplied: {error}") from None
        raise
