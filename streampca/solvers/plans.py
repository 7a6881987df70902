"""The interface of a solver: it offers a plan for each of its strategies, and executes one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from streampca.backends.precision import Precision
from streampca.execution.cost import Schedule
from streampca.solvers.base import Fallback, SolverRequest, Spectrum
from streampca.solvers.problem import Problem

if TYPE_CHECKING:
    from streampca.solvers.data_matrix import DataMatrix


class Strategy(NamedTuple):
    """A solver's name, with the axis that its passes stream. The other axis is resident."""

    solver: str
    axis: int
    is_basis_resident: bool = True

    @property
    def basis_axis(self) -> int:
        """The axis that indexes its eigenvectors: COLUMNS for those of AᵀA, and ROWS for AAᵀ."""
        return 1 - self.axis if self.is_basis_resident else self.axis


@dataclass(frozen=True, kw_only=True)
class SolverPlan:
    """One way to solve a `Problem` within its budget. A solver may subclass it."""

    solver: Solver
    strategy: Strategy
    schedule: Schedule
    """The schedule of each pass."""
    pass_count: int
    seconds: float
    algebra_seconds: float = 0
    """The solver's longest step between or after passes, on one core."""
    components_schedule: Schedule | None = None
    """The schedule of the pass from eigenvectors of AAᵀ to components, if it is not `schedule`."""

    @property
    def precision(self) -> Precision:
        return self.schedule.requirements.precision

    @property
    def ranking_seconds(self) -> float:
        """The time by which the planner compares it with other plans."""
        return self.seconds


class Solver(ABC):
    """Each is the `SOLVER` of a module that `options.SOLVERS` names."""

    name: ClassVar[str]
    strategies: ClassVar[tuple[Strategy, ...]]
    is_iterative: ClassVar[bool] = False
    """Whether its pass count depends on the spectrum."""
    forms_covariance: ClassVar[bool] = False
    """Whether it forms AᵀA. It then scales the features there, and resolves mixed units."""

    def estimate_min_seconds(self, problem: Problem, strategy: Strategy) -> float:
        """Return a cheap lower bound on a plan's time, so that small jobs skip slow strategies."""
        return 0.0

    @abstractmethod
    def create_plan(
        self, problem: Problem, strategy: Strategy, precision: Precision
    ) -> SolverPlan | None:
        """Return the fastest plan in `precision` or a finer one, or None if none fits."""

    @abstractmethod
    def solve(self, data: DataMatrix, request: SolverRequest) -> Spectrum | Fallback:
        """Execute `data.plan`. The eigenvectors are indexed by its strategy's `basis_axis`."""
