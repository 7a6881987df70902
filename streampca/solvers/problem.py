"""The size and resources of a fit, from which each solver makes its plans."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from streampca.backends.precision import Precision
from streampca.basics import ROWS, DType
from streampca.blocks.design import FillIn
from streampca.errors import InputError, OptionError
from streampca.execution.cost import PassCost, PassRequirements, Schedule
from streampca.execution.cost_model import can_read_codes
from streampca.execution.resources import Resources
from streampca.execution.schedule import find_schedule
from streampca.options import DEFAULT_COMPONENT_COUNT, Options, spelling
from streampca.solvers.component_count import ComponentTarget
from streampca.tuning import get_tuning

if TYPE_CHECKING:
    from streampca.readers.source import Source

_FEATURE_BYTES = 120  # each feature's mean, std and factor, and their copies
_ORTHONORMALIZATION_FLOPS = 6  # for each feature and each pair of components


@dataclass(frozen=True, kw_only=True)
class Problem:
    """Equal problems have the same plans, on the same source and resources."""

    source: Source = field(compare=False)
    resources: Resources = field(compare=False)
    shape: tuple[int, int]
    """N×D, after selection."""
    target: ComponentTarget
    copies_blocks: bool = False
    """This and the next four are as in `PassRequirements`."""
    keeps_float32: bool = True
    accepts_codes: bool = False
    has_few_levels: bool = False
    fill_in: FillIn = FillIn()
    needs_std: bool = False
    """Whether the features are scaled by a std that is not measured yet."""
    metadata_bytes: int = 0
    """The memory of masks, weights and labels."""

    @property
    def reserved_bytes(self) -> int:
        """The memory that every solver holds throughout, besides its own arrays."""
        return self.metadata_bytes + self.shape[1] * _FEATURE_BYTES

    @property
    def reads_codes(self) -> bool:
        """Whether thin products and statistics use codes, in each panel that has few levels."""
        return self.accepts_codes and can_read_codes(self.source, self.resources)

    @property
    def is_coded(self) -> bool:
        """Whether every such panel is expected to have few levels."""
        return self.reads_codes and (self.source.has_dosages or self.has_few_levels)

    def find_schedule(
        self,
        axis: int,
        cost: PassCost,
        precision: Precision,
        *,
        during_pass_bytes: int = 0,
        between_passes_bytes: int = 0,
    ) -> Schedule | None:
        """Return the fastest schedule of a pass along `axis`, or None if none fits the budget.

        The two byte counts are the peaks of the solver's own arrays.
        """
        requirements = PassRequirements(
            axis=axis,
            cost=cost,
            precision=precision,
            copies_blocks=self.copies_blocks,
            keeps_float32=self.keeps_float32,
            selected_shape=self.shape,
            accepts_codes=self.accepts_codes,
            has_few_levels=self.has_few_levels,
            fill_in=self.fill_in,
            reserved_bytes=self.reserved_bytes + during_pass_bytes,
            between_passes_bytes=self.reserved_bytes + between_passes_bytes,
        )
        return find_schedule(self.source, self.resources, requirements)

    def estimate_components_bytes(self, basis_axis: int, count: int, dtype: DType) -> int:
        """Return the peak while `count` components are formed, which takes two copies."""
        return self.shape[1] * count * (8 + (dtype.itemsize if basis_axis == ROWS else 8))

    def estimate_components_seconds(self, basis_axis: int) -> float:
        """Return the time to orthonormalize components that come from eigenvectors of AAᵀ."""
        flops = _ORTHONORMALIZATION_FLOPS * self.shape[1] * self.target.initial_count**2
        return flops / get_tuning().float64_flops if basis_axis == ROWS else 0.0


def create_component_target(
    options: Options, shape: tuple[int, int], source_name: str
) -> ComponentTarget:
    """Return the target of `options.n_components` for N×D data, or raise if it is impossible."""
    n, d = shape
    if n < 2:
        raise InputError(
            f"{source_name} has {n} sample to fit. A variance needs at least 2. Give more samples "
            "or, if they lie along other axes, name those in "
            f"{spelling.format_option('sample_axes')}: "
            "image,y,x for the pixels of a TIFF, or 1 for the columns of a row."
        )
    max_rank = min(d, n - options.center)
    requested = options.n_components or min(DEFAULT_COMPONENT_COUNT, max_rank)
    requested = min(n, d) if requested == "all" else requested
    if isinstance(requested, int) and requested > min(n, d):
        raise OptionError(
            f"n_components is {requested}, but {source_name} has {n} samples and {d} feature(s) "
            f"to fit. Choose at most {min(n, d)}."
        )
    return ComponentTarget(requested, max_rank)
