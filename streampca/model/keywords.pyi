# Generated from options/declarations.py by `python -m tests.options.keyword_stub`. Do not edit.
# fmt: off
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import TypedDict

from streampca.options.values import ComponentCount as ComponentCount
from streampca.options.values import DType, Scheduler, VectorLike

def expand_keywords[F: Callable[..., object]](target: F) -> F: ...

class _G0(TypedDict, total=False):
    dataset: str | list[str] | tuple[str, ...] | None
    concat: str | None
    read_options: Mapping[str, object] | str | Sequence[str] | None
    sample_axes: int | str | Sequence[int | str] | None
    sample_labels: str | None
    missing_value: float | None
    select: Mapping[str, object] | str | Sequence[str] | None
    align: str | None
    storage_options: Mapping[str, object] | str | Sequence[str] | None
class _G1(TypedDict, total=False):
    select_samples: VectorLike | None
class _G2(TypedDict, total=False):
    sample_weight: VectorLike | None
class _G3(TypedDict, total=False):
    n_components: int | float | str | None
class _G4(TypedDict, total=False):
    center: bool
    scale: bool
    whiten: bool
    tol: float
    updatable: bool
class _G5(TypedDict, total=False):
    clip: float | None
    scale_by: str | None
    highly_variable: int | None
    select_features: VectorLike | None
    feature_multiplier: VectorLike | None
    normalize_total: float | str | None
    normalize_l2: bool
    log1p: bool
    solver: str
class _G6(TypedDict, total=False):
    center_by: VectorLike | None
    regress_out: VectorLike | Sequence[VectorLike] | None
class _G7(TypedDict, total=False):
    missing: str | None
class _G8(TypedDict, total=False):
    seed: int
class _G9(TypedDict, total=False):
    sketch: int | None
class _G10(TypedDict, total=False):
    memory: int | float | str | None
    threads: int | None
    scheduler: Scheduler | None
class _G11(TypedDict, total=False):
    checkpoint: str | PathLike[str] | None
class _G12(TypedDict, total=False):
    overwrite: bool
class _G13(TypedDict, total=False):
    progress: bool
class _G14(TypedDict, total=False):
    dtype: DType | None
class _G15(TypedDict, total=False):
    diagnostics: bool
class _G16(TypedDict, total=False):
    labelled: bool
class _G17(TypedDict, total=False):
    scores: str | PathLike[str] | None
class _G18(TypedDict, total=False):
    color_by: VectorLike | None

class OpenKeywords(_G0, _G1, _G2): ...
class PlanKeywords(_G0, _G1, _G2, _G4, _G5, _G6, _G7, _G8, _G10, _G11, _G12, _G13): ...
class FitKeywords(_G0, _G1, _G2, _G4, _G5, _G6, _G7, _G8, _G9, _G10, _G11, _G13, _G18): ...
class EstimatorKeywords(_G0, _G4, _G5, _G6, _G10): ...
class AccumulatorKeywords(_G0, _G3, _G4, _G5, _G6, _G7, _G8, _G9, _G10, _G13): ...
class FinishKeywords(_G4, _G8): ...
class UpdateKeywords(_G0, _G1, _G2, _G3, _G10, _G11, _G13): ...
class EvaluateKeywords(_G0, _G1, _G2, _G3, _G6, _G7, _G10, _G11, _G12, _G13, _G17, _G18): ...
class ToAnnDataKeywords(_G0, _G1, _G3, _G6, _G7, _G10, _G11, _G12, _G13, _G14): ...
class ReconstructKeywords(_G0, _G1, _G3, _G6, _G7, _G10, _G11, _G12, _G13, _G14, _G16): ...
class TransformKeywords(_G0, _G1, _G3, _G6, _G7, _G10, _G11, _G12, _G13, _G14, _G15, _G16): ...
