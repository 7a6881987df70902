"""View a model of several variables one variable at a time."""

from dataclasses import replace

from streampca.basics import Array
from streampca.blocks.moments import Mean
from streampca.blocks.subset import Subset
from streampca.dataset.feature_layout import list_variables
from streampca.errors import OptionError
from streampca.model.state.fit import Fit
from streampca.options import format_suggestion


def list_variable_names(fit: Fit) -> list[str]:
    name = fit.reading.quantity or fit.reading.dataset
    return [variable.name for variable in list_variables(fit.features, name)]


def select_variable(fit: Fit, name: str) -> Fit:
    """Return `fit` restricted to the features of variable `name`, for maps and plots.

    The result must not project data: its components are not orthonormal, and its steps keep the
    vectors of all variables.
    """
    names = list_variable_names(fit)
    if name not in names:
        raise OptionError(
            f"The model has no variable {name}. {format_suggestion(name, filter(None, names))}"
        )
    if len(names) == 1:
        return fit
    index, projection = names.index(name), fit.projection
    _, axes, columns = list_variables(fit.features)[index]
    selected_range = projection.pipeline.features.map_range(columns)

    def select_values(values: Array | None) -> Array | None:
        return None if values is None else values[selected_range]

    projection = replace(
        projection,
        pipeline=replace(
            projection.pipeline, features=Subset(axes.size, fit.kept_features[columns])
        ),
        mean=Mean(projection.mean.origin[selected_range], projection.mean.offset[selected_range]),
        std=projection.std[selected_range],
        factor=select_values(projection.factor),
        components=projection.components[:, selected_range],
        fill=select_values(projection.fill),
    )
    return replace(
        fit,
        projection=projection,
        features=axes,
        reading=fit.reading.variables[index],
        multiplier=select_values(fit.multiplier),
        analyzed_std=select_values(fit.analyzed_std),
        accumulated=None,
    )


def split_variables(fit: Fit) -> dict[str, Fit]:
    """Return `select_variable` for each of the model's variables, in their order."""
    return {name: select_variable(fit, name) for name in list_variable_names(fit)}
