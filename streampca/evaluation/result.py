"""The result of an evaluation: total and projected variance, error, PVE and the residual check."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from streampca import reduce_instance
from streampca.basics import Array
from streampca.evaluation.score_views import ScoreViews
from streampca.options.spelling import format_count

if TYPE_CHECKING:
    from streampca.model.notes import Note


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """The measurements of a model on N samples, from `Model.evaluate`.

    Each is a weighted mean over the samples (divisor N) of the preprocessed values a, centered
    on the model's mean. V is the M×D matrix of components, and S the covariance of a.

    Attributes
    ----------
    n_samples : int
        The number N of measured samples.
    total_variance : float
        The mean of ‖a‖².
    reconstruction_error : float
        The mean of ‖a − VᵀVa‖².
    component_variance : numpy.ndarray of shape (M,)
        The mean squared score of each component, before whitening.
    residuals : numpy.ndarray of shape (M,), or None
        ‖Sv − λv‖ for each component. It is None unless the samples are the fitted ones, or
        meet the bound.
    allowed_residuals : numpy.ndarray of shape (M,)
        The bound on `residuals`: tol·λ plus the rounding error of float64.
    samples_left_out : int
        The number of samples that were excluded for missing values.
    sample_rows : numpy.ndarray
        The indices of some evenly spaced samples.
    sample_scores : numpy.ndarray
        The scores of `sample_rows`, before whitening.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> x = np.random.default_rng(0).normal(size=(100, 5))
    >>> evaluation = streampca.fit(x, 2).evaluate(x)
    >>> evaluation.pve_curve.round(2), round(evaluation.pve, 2)
    (array([0.28, 0.51]), 0.51)
    >>> round(evaluation.projected_variance / evaluation.total_variance, 2)
    0.51
    >>> evaluation.identity_gap < 1e-12, evaluation.within_tol
    (True, True)
    """

    n_samples: int
    total_variance: float
    reconstruction_error: float
    component_variance: Array
    residuals: Array | None
    allowed_residuals: Array
    samples_left_out: int
    sample_rows: Array
    sample_scores: Array
    views: ScoreViews = ScoreViews()
    """The leading scores of all samples, binned for the report."""
    model_variances: tuple[float, ...] = ()
    """The model's variances, with which a report detects the evaluation of another model."""
    notes: tuple[Note, ...] = ()
    """The notes on the data. For a fit's own evaluation, the model has them instead."""

    @property
    def projected_variance(self) -> float:
        """The mean of ‖Va‖², which is the sum of `component_variance`."""
        return float(self.component_variance.sum())

    @property
    def pve_curve(self) -> Array:
        """The proportion of variance explained by the first 1, 2, … M components."""
        return compute_fractions(self.component_variance.cumsum(), self.total_variance).clip(max=1)

    @property
    def pve(self) -> float:
        """The proportion of variance explained, `projected_variance` / `total_variance`."""
        return float(self.pve_curve[-1])

    @property
    def identity_gap(self) -> float:
        """abs(total − projected − error) / total, of three independently measured terms."""
        difference = self.total_variance - self.projected_variance - self.reconstruction_error
        return float(compute_fractions(np.abs([difference]), self.total_variance)[0])

    @property
    def within_tol(self) -> bool | None:
        """Whether all `residuals` are within `allowed_residuals`, or None without residuals."""
        if self.residuals is None:
            return None
        return bool((self.residuals <= self.allowed_residuals).all())

    def summary(self) -> dict[str, Any]:
        """Return the evaluation's entries of a run's summary.json.

        Returns
        -------
        dict
            The measurements and notes, as JSON values.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> x = np.random.default_rng(0).normal(size=(100, 5))
        >>> streampca.fit(x, 2).evaluate(x).summary()["within_tol"]
        True
        """
        names = (
            "n_samples", "samples_left_out", "total_variance", "projected_variance",
            "reconstruction_error", "pve", "identity_gap", "component_variance", "pve_curve",
            "residuals", "allowed_residuals", "within_tol",
        )  # fmt: skip
        values = {name: np.asarray(getattr(self, name)).tolist() for name in names}
        return values | {"notes": list(self.notes)}

    __reduce__ = reduce_instance

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"views": asdict(self.views)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(views := state.get("views"), dict):  # not so in a released pickle
            vars(self)["views"] = ScoreViews.from_dict(views)

    def __repr__(self) -> str:
        return "\n".join(format_evaluation(self.summary()))


def compute_fractions(values: Array, total: float) -> Array:
    """Return `values` / `total`, or zeros if `total` is zero."""
    return values / total if total > 0 else np.zeros_like(values)


def compute_allowed_residuals(
    variances: Array, measured_variances: Array, floors: Array, tol: float
) -> Array:
    """Return the bound on ‖Sv − λv‖ for each component: tol·λ plus rounding. All have shape (M,).

    `variances` are the model's λ, and `floors` their rounding errors f. A residual's rounding
    error, √(fᵢ·f₁), grows with the largest feature and could hide a wrong eigenpair among small
    ones. It is therefore allowed only where `measured_variances` agree with λ within tol·λ + fᵢ.
    """
    bound = tol * variances
    agrees = np.abs(measured_variances - variances) <= bound + floors
    return np.asarray(bound + np.where(agrees, np.sqrt(floors) * np.sqrt(floors[0]), floors))


def build_evaluation_rows(evaluation: dict[str, Any]) -> list[list[str]]:
    rows = [
        ["total variance", f"{evaluation['total_variance']:.7g}"],
        ["projected variance", f"{evaluation['projected_variance']:.7g}"],
        ["reconstruction error", f"{evaluation['reconstruction_error']:.7g}"],
        ["PVE", f"{evaluation['pve']:.6f}"],
        ["identity gap", f"{evaluation['identity_gap']:.1e} of the total"],
    ]
    if evaluation["residuals"] is not None:
        allowed = np.maximum(evaluation["allowed_residuals"], np.finfo(float).tiny)
        max_ratio = (evaluation["residuals"] / allowed).max()
        verdict = "passed" if evaluation["within_tol"] else "FAILED"
        detail = f"the worst residual is {max_ratio:.1g} times what tol allows"
        rows.append(["accuracy check", f"{verdict}: {detail}"])
    if count := evaluation["samples_left_out"]:
        rows.append(["left out", f"{format_count(count, 'sample')} with missing values"])
    return rows


def format_notes(notes: Iterable[Note]) -> list[str]:
    return [("Warning: " if note["warning"] else "") + note["message"] for note in notes]


def format_evaluation(evaluation: dict[str, Any]) -> list[str]:
    """Return the lines that display `evaluation`, a result of `Evaluation.summary`."""
    title = f"Evaluation on {format_count(evaluation['n_samples'], 'sample')}"
    rows = build_evaluation_rows(evaluation)
    width = max(len(name) for name, _ in rows)
    lines = [f"  {name:<{width}}  {value}" for name, value in rows]
    return [title, *lines, *format_notes(evaluation["notes"])]
