"""Plots of variances, scores and residuals."""

import numpy as np
from matplotlib.axes import Axes as PlotAxes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator, PercentFormatter

from streampca.basics import Array
from streampca.errors import InputError
from streampca.evaluation.result import Evaluation, compute_fractions
from streampca.model.state.fit import Fit
from streampca.model.state.patterns import compute_relative_sampling_error
from streampca.plots.canvas import BLUE, GRAY, ORANGE, Plot, add_axes, create_chart, set_title
from streampca.solvers.component_count import ELBOW_WINDOW, find_elbow

_MIN_ERROR_BAR_FRACTION = 0.01  # of the variance, because a log axis has no zero


def _collect_variances(model: Fit) -> Array:
    """Return the model's variances, followed by any further ones that the solver computed."""
    variances = np.append(model.explained_variance, model.trailing_variances[:-1])
    return np.append(variances, model.scree[len(variances) :])


def _get_marker_size(count: int) -> float:
    return 3.5 if count <= 30 else 2


def _plot_by_component(axes: PlotAxes, values: Array, line_style: str = "-") -> None:
    x_values = np.arange(1, len(values) + 1)
    axes.plot(
        x_values, values, f"o{line_style}", color=BLUE, ms=_get_marker_size(len(values)), lw=1.2
    )
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _plot_discarded(axes: PlotAxes, values: Array, n_components: int, label: str = "") -> None:
    """Continue the curve in gray beyond `n_components`."""
    if len(values) > n_components:
        x_values, size = np.arange(n_components, len(values) + 1), _get_marker_size(len(values))
        style = {"color": GRAY, "ms": size, "lw": 1.2, "zorder": 1.5, "label": label}
        axes.plot(x_values, values[n_components - 1 :], "o-", **style)


def _set_log_scale(axes: PlotAxes, subticks: tuple[int, ...] = (1,)) -> None:
    """Use a logarithmic y axis with ticks at `subticks` times each power of ten."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=subticks, numticks=7))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_locator(NullLocator())


def pve(model: Fit) -> Plot:
    """Plot the cumulative proportion of variance explained (PVE) against the component count M.

    The plot marks the model's M and the elbow. Values beyond the model's M are gray.

    Parameters
    ----------
    model : Model
        A fitted model.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> figure = streampca.plots.pve(streampca.fit(x, 3))
    >>> figure.axes[0].get_title("left")
    'Variance explained'
    """
    figure, axes = create_chart("Variance explained", "number of components, M", "PVE")
    variances, n_components = _collect_variances(model), model.n_components
    curve = compute_fractions(variances.cumsum(), model.variance_sum)
    _plot_by_component(axes, curve[:n_components])
    _plot_discarded(axes, curve, n_components)
    axes.axvline(
        n_components,
        color=BLUE,
        lw=0.8,
        ls=":",
        label=f"selected: M = {n_components}, {curve[n_components - 1]:.1%}",
    )
    if len(variances) > 2:
        elbow, window = find_elbow(variances[:ELBOW_WINDOW]), min(ELBOW_WINDOW, len(variances))
        label = f"elbow of the first {window}: M = {elbow}"
        axes.plot(elbow, curve[elbow - 1], "o", ms=11, mfc="none", mec=ORANGE, mew=1.6, label=label)
    axes.set_ylim(0, min(1.04, max(1e-3, 1.15 * curve[-1])))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=None if curve[-1] < 0.1 else 0))
    axes.legend(loc="lower right", fontsize=8.5, framealpha=0.9, edgecolor="none")
    return figure


def scree(model: Fit) -> Plot:
    """Plot each component's variance λ with its sampling error.

    The error bars are λ√(2/N) for N independent samples (North et al., 1982, Monthly Weather
    Review 110). The y axis is logarithmic if the variances span 2 to 12 orders of magnitude.

    Parameters
    ----------
    model : Model
        A fitted model.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> figure = streampca.plots.scree(streampca.fit(x, 3))
    >>> figure.axes[0].get_title("left")
    'Scree plot'
    """
    figure, axes = create_chart("Scree plot", "component", "variance")
    variances = _collect_variances(model)
    _plot_by_component(axes, model.explained_variance)
    _plot_discarded(axes, variances, model.n_components, "discarded")
    relative_error = compute_relative_sampling_error(model)
    ends = np.outer(
        variances, [max(1 - relative_error, _MIN_ERROR_BAR_FRACTION), 1 + relative_error, np.nan]
    ).ravel()
    x_values = np.arange(1, len(variances) + 1).repeat(3)
    label = f"North's sampling error, ±{float(f'{100 * relative_error:.2g}'):g}%"
    axes.plot(x_values, ends, color=ORANGE, lw=1.2, zorder=1, label=label)
    axes.legend(loc="upper right", fontsize=8.5, framealpha=0.9, edgecolor="none")
    if 100 * variances[-1] < variances[0] < 1e12 * variances[-1]:
        _set_log_scale(axes, (1, 3) if variances[0] < 1000 * variances[-1] else (1,))
    else:
        axes.set_ylim(bottom=0)
    return figure


def variance_split(evaluation: Evaluation) -> Plot:
    """Plot the total variance as a bar of projected variance and reconstruction error.

    White lines separate the contributions of the first 12 components.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `Model.evaluate`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> figure = streampca.plots.variance_split(streampca.fit(x, 3).evaluate(x))
    >>> figure.axes[0].get_title("left").startswith("Total variance")
    True
    """
    figure = Plot(figsize=(9.6, 1.15))
    axes = add_axes(figure, 0.15, 0.4, 9.3, 0.4)
    set_title(axes, f"Total variance: {evaluation.total_variance:.5g}")
    fraction, error = evaluation.pve, evaluation.reconstruction_error
    axes.barh([0, 0], [fraction, 1 - fraction], 1, [0, fraction], color=[BLUE, ORANGE])
    axes.vlines(evaluation.pve_curve[:12], -0.5, 0.5, color="white", lw=0.8)
    projected_label = f"projected variance {evaluation.projected_variance:.5g} ({fraction:.2%})"
    axes.text(0, -0.7, projected_label, color=BLUE, va="top")
    error_label = f"reconstruction error {error:.5g} ({1 - fraction:.2%})"
    axes.text(1, -0.7, error_label, color=ORANGE, va="top", ha="right")
    axes.set(xlim=(0, 1), ylim=(-0.5, 0.5))
    axes.set_axis_off()
    return figure


def scores(evaluation: Evaluation) -> Plot:
    """Plot the second score against the first, for evenly spaced samples.

    With one component, the x axis is the sample index.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `Model.evaluate`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> figure = streampca.plots.scores(streampca.fit(x, 3).evaluate(x))
    >>> figure.axes[0].get_title("left")
    'Scores of 100 samples'
    """
    values = evaluation.sample_scores
    subset_label = f"{len(values):,} of " if len(values) < evaluation.n_samples else ""
    names = ("PC1", "PC2") if values.shape[1] > 1 else ("sample", "PC1")
    figure, axes = create_chart(f"Scores of {subset_label}{evaluation.n_samples:,} samples", *names)
    points = values.T[:2] if values.shape[1] > 1 else (evaluation.sample_rows, values[:, 0])
    is_dense = len(values) > 300
    axes.plot(
        *points, "o", color=BLUE, ms=2.5 if is_dense else 4.5, alpha=0.4 if is_dense else 0.8, mew=0
    )
    return figure


def accuracy(evaluation: Evaluation) -> Plot:
    """Plot each component's residual ‖Sv − λv‖ as a fraction of its tolerance.

    S is the covariance matrix, v a component and λ its variance. A value above 1 fails the check.

    Parameters
    ----------
    evaluation : Evaluation
        The result of `Model.evaluate`.

    Returns
    -------
    matplotlib.figure.Figure

    Raises
    ------
    InputError
        If `evaluation` is not of the data that the model was fitted on.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 8))
    >>> figure = streampca.plots.accuracy(streampca.fit(x, 3).evaluate(x))
    >>> figure.axes[0].get_title("left")
    'Accuracy check: ‖Sv − λv‖'
    """
    if evaluation.residuals is None:
        raise InputError("Residuals are only measured on the data that the model was fitted on.")
    figure, axes = create_chart("Accuracy check: ‖Sv − λv‖", "component", "residual / tolerance")
    tolerances = np.maximum(evaluation.allowed_residuals, np.finfo(float).tiny)
    ratios = (evaluation.residuals / tolerances).clip(1e-14)
    _plot_by_component(axes, ratios, line_style="")
    axes.axhline(1, color=ORANGE, lw=1.2)
    _set_log_scale(axes)
    axes.set_ylim(min(1e-2, ratios.min() / 3), max(4, 3 * ratios.max()))
    return figure
