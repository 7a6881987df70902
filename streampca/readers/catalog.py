"""The arrays of an input, with their metadata."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, NoReturn

from streampca.basics import Array
from streampca.errors import AmbiguousError, InputError
from streampca.options import format_suggestion, spelling
from streampca.readers.arrays.base import Reader
from streampca.readers.labels import Coordinate
from streampca.readers.metadata import VariableMetadata
from streampca.readers.source import Source


@dataclass(frozen=True, eq=False)
class Constant[T]:
    """A picklable callable that returns `value`, for the lazy fields of a `Variable`."""

    value: T

    def __call__(self) -> T:
        return self.value


def raise_input_error(message: str) -> NoReturn:
    """The `open` function of a variable that is listed but cannot be read."""
    raise InputError(message)


class VariantLoci(NamedTuple):
    """The coordinates of a genotype array that locate each variant."""

    chromosome_coordinate: str
    position_coordinate: str
    read_contig_names: Callable[[], Iterable[str]] | None = None
    """If `chromosome_coordinate` holds indexes, it returns the names that they refer to."""


@dataclass(frozen=True, eq=False)
class Variable:
    shape: tuple[int, ...]
    dtype: Any
    open: Callable[[], Reader | Source]
    """A Source is two-dimensional, with samples as rows."""
    _: KW_ONLY
    layout: str = ""
    dims: tuple[str, ...] | None = None
    coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    scalar_coordinates: Mapping[str, Coordinate] = field(default_factory=dict)
    """Coordinates with one label for the whole array, such as the date of a single map."""
    sample_axes: tuple[int, ...] | None = None
    """The sample axes that the metadata declares."""
    candidate: bool = True
    """Whether it can be chosen when `dataset` is not given."""
    default: bool = False
    """Whether the format names it as the data."""
    internal: bool = False
    """Whether it is auxiliary data, such as an index or a graph. `inspect` omits it."""
    quantity: str = ""
    """The name of what it measures, where the format has one. Other quantities do not stack."""
    units: str = ""
    description: Callable[[], VariableMetadata] = VariableMetadata
    """Returns the attributes and the grid, for outputs that have the array's axes."""
    log_scaled: bool = False
    """Whether the input records that log1p was applied, as scanpy does."""
    log_base: float | None = None
    """The base that the input records for that logarithm. None is the natural logarithm."""
    notes: tuple[str, ...] = ()
    """Notes for the result, on what is excluded or treated as labels."""
    is_split_by_features: bool = False
    """Whether the format often has one file for each range of features, such as a chromosome."""
    variant_loci: VariantLoci | None = None
    full_variable_name: str | None = None
    """If features are excluded, the name of the variable that has all of them."""
    feature_mask: Array | None = None
    """If features are excluded, a mask over all of them. Positional indexes count all."""
    open_with_sentinels: Callable[[], Reader | Source] | None = None
    """If `open` turns codes such as −1 into NaN, this reads them as values, for a model."""
    sentinel_note: str = ""
    """The note that names those codes. It is omitted where they are read as values."""
    with_sample_labels: Callable[[str], Variable] | None = None
    """Returns a table's variable with the named column as sample labels instead of a feature."""


@dataclass(frozen=True, eq=False)
class Catalog:
    source_name: str
    variables: Mapping[str, Variable]
    unusable: Mapping[str, str] = field(default_factory=dict)
    """By name, the reason that an array cannot be read."""
    text_vectors: Callable[[], Mapping[str, Coordinate]] = dict
    """Returns the annotations and columns that hold text, categories or dates, by name."""

    def list_candidates(self) -> list[str]:
        return [name for name, variable in self.variables.items() if variable.candidate]

    def format_source_name(self, name: str) -> str:
        return f"{self.source_name}:/{name}" if name else self.source_name

    def get(self, name: str) -> Variable:
        name = name.strip("/")
        if name in self.unusable:
            raise InputError(f"{self.format_source_name(name)} {self.unusable[name]}.")
        if list(self.variables) == [""] and name:
            raise InputError(f"{self.source_name} is a single array, so {name} is not in it.")
        if name not in self.variables:
            hint = (
                format_suggestion(name, self.variables) if self.variables else "It holds no arrays."
            )
            raise InputError(f"{self.source_name} has no array named {name}. {hint}")
        return self.variables[name]

    def choose_variable(self, name: str | None = None) -> Variable:
        return self.get(self.choose_name(name))

    def choose_name(self, name: str | None) -> str:
        """Return the name of the array to analyze: `name`, else the default or only candidate."""
        if name is not None:
            descendants = [n for n in self.list_candidates() if n.startswith(f"{name.strip('/')}/")]
            if len(descendants) == 1 and name.strip("/") not in self.variables:
                return descendants[0]
            self.get(name)
            return name.strip("/")
        defaults = [name for name, variable in self.variables.items() if variable.default]
        choices = defaults or self.list_candidates() or list(self.variables)
        if len(choices) == 1:
            return choices[0]
        if not choices:
            reasons = [f" {self.format_source_name(n)} {self.unusable[n]}." for n in self.unusable]
            raise InputError(f"{self.source_name} holds no numeric array.{''.join(reasons[:3])}")
        lines = [f"  {name}  {format_shape(self.variables[name].shape)}" for name in choices[:30]]
        option = spelling.format_option("dataset")
        heading = f"{self.source_name} holds several arrays. Choose one with {option}:"
        raise AmbiguousError("\n".join([heading, *lines]), [{"dataset": name} for name in choices])


def format_shape(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape)) or "scalar"
