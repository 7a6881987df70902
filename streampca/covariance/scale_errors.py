"""The message for a feature whose scale hides the components of the others."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from streampca.blocks.subset import Subset
from streampca.covariance.graded import FeatureScaleError
from streampca.errors import InputError
from streampca.options.spelling import format_option

if TYPE_CHECKING:
    from streampca.readers.labels import Axes


@contextlib.contextmanager
def translate_feature_scale_error(
    features: Axes, selected: Subset, source_name: str
) -> Iterator[None]:
    """Turn a FeatureScaleError into an InputError that names the large feature."""
    try:
        yield
    except FeatureScaleError as error:
        name = features.get_item_name(selected.get_stored_index(error.feature_index))
        raise InputError(
            f"{source_name}: the std of {name} is {error.std_ratio:.0e} times that of other "
            "features, and the solver cannot resolve their components.\n"
            f"Give {format_option('scale', True)}, leave it out with "
            f"{format_option('select_features')}, or ask for fewer components. Unless several "
            f"large features nearly repeat each other, {format_option('solver', 'covariance')} "
            "resolves them."
        ) from None
