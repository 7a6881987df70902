"""VCF Zarr: calls are stored as variants by samples, and genotypes are analyzed as dosages."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from streampca.basics import COLUMNS, FLOAT32, Array, BufferPool
from streampca.readers.arrays.base import Extent, Reader, Region
from streampca.readers.catalog import VariantLoci
from streampca.readers.container import Container
from streampca.readers.conventions.cf_values import apply_decoding
from streampca.readers.conventions.plain import UnusableReasons, Variables
from streampca.readers.labels import Coordinate

_MISSING = -1
_PADDING = -2
"""Pads a call that has fewer values than the last axis holds."""

_CALL_DIMS = ("variants", "samples")
_GENOTYPES = "call_genotype"
_DOSAGES = "dosage"
_ALLELES = "variant_allele"
_LABELS = {
    "samples": ("sample_id", "samples"),
    "variants": ("variant_id", "variants"),
    "variant_contig": ("variant_contig", "variants"),
    "variant_position": ("variant_position", "variants"),
}
_INTERNAL = ("region_index", "contig_length", "call_genotype_phased")
_VALUE_SECONDS = 1e-9


class _DosageReader(Reader):
    """Counts each call's non-reference alleles. A call with a missing allele is NaN."""

    def __init__(self, container: Container) -> None:
        source_name = container.format_source_name(_DOSAGES)
        genotypes = container.open_reader(_GENOTYPES)
        super().__init__(source_name, genotypes.shape[:2], FLOAT32, genotypes.chunks[:2])
        self._genotypes, self._ploidy = genotypes, genotypes.shape[2]
        self.stored_dtype, self.locations = genotypes.dtype, genotypes.locations
        self.has_dosages = self._ploidy <= 2

    def read_into(self, region: Region, out: Array, buffer_pool: BufferPool) -> None:
        calls = buffer_pool.get_array("calls", (*out.shape, self._ploidy), self._genotypes.dtype)
        self._genotypes.read_into((*region, slice(0, self._ploidy)), calls, buffer_pool)
        counts = np.zeros(out.shape, np.min_scalar_type(self._ploidy))
        is_missing = calls[..., 0] == _PADDING  # a call with no alleles at all
        # NumPy is slow to reduce along a short last axis.
        for alleles in np.moveaxis(calls, -1, 0):
            counts += (alleles > 0).view(np.uint8)
            is_missing |= alleles == _MISSING
        out[...] = counts
        np.copyto(out, np.nan, where=is_missing)

    def prefetch(self, region: Region, buffer_pool: BufferPool) -> None:
        self._genotypes.prefetch((*region, slice(0, self._ploidy)), buffer_pool)

    def estimate_read_seconds(self, extent: Extent) -> float:
        stored = (*extent, self._ploidy)
        return self._genotypes.estimate_read_seconds(stored) + math.prod(stored) * _VALUE_SECONDS

    def estimate_buffer_bytes(self, extent: Extent) -> int:
        stored = (*extent, self._ploidy)
        calls = math.prod(stored) * self._genotypes.dtype.itemsize
        return self._genotypes.estimate_buffer_bytes(stored) + calls + 4 * math.prod(extent)


def _open_field(container: Container, name: str) -> Reader:
    """Open a field such as call_DP, masked by VCF's codes instead of Zarr's fill value."""
    reader = container.open_reader(name)
    attrs = {"missing_value": [_MISSING, _PADDING]} if reader.dtype.kind == "i" else {}
    return apply_decoding(reader, attrs, netcdf=False)


def _read_reference_alleles(container: Container, allele_count: int) -> Iterator[Array]:
    """Yield the first allele of each variant, in batches."""
    start = 0
    for batch in container.read_batches(_ALLELES):
        yield batch[-start % allele_count :: allele_count]
        start += len(batch)


def _read_contig_names(container: Container) -> list[str]:
    """Return `contig_id` or, before VCF Zarr 0.2, the `contigs` attribute."""
    if "contig_id" in container.nodes:
        return list(container.create_coordinate("contig_id", "contigs").load())
    return list(container.nodes[""].attrs.get("contigs", ()))


def apply_convention(container: Container, variables: Variables, unusable: UnusableReasons) -> None:
    calls = [
        name
        for name, variable in variables.items()
        if name.startswith("call_") and (variable.dims or ())[:2] == _CALL_DIMS
    ]
    if not calls:
        return
    labels = {
        label: container.create_coordinate(name, dim)
        for label, (name, dim) in _LABELS.items()
        if name in container.nodes and container.nodes[name].dims == (dim,)
    }
    alleles = container.nodes.get(_ALLELES)
    if alleles and alleles.shape and alleles.dims == ("variants", "alleles"):
        read = partial(_read_reference_alleles, container, alleles.shape[1])
        labels["other_allele"] = Coordinate.from_batches(["variants"], read)
    loci = VariantLoci("variant_contig", "variant_position", partial(_read_contig_names, container))
    for name, variable in variables.items():
        is_mask = name.endswith(("_mask", "_fill")) and name.rpartition("_")[0] in container.nodes
        internal = is_mask or name in _INTERNAL
        if name in calls and not internal:
            coordinates = {**variable.coordinates, **labels}
            variables[name] = replace(
                variable, coordinates=coordinates, sample_axes=(COLUMNS,), variant_loci=loci
            )
            if name != _GENOTYPES:
                opener = partial(_open_field, container, name)
                variables[name] = replace(
                    variables[name], open=opener, open_with_sentinels=variable.open
                )
        else:
            variables[name] = replace(variable, candidate=False, internal=internal)
    if _GENOTYPES not in calls or _DOSAGES in container.nodes:
        return
    genotypes = variables[_GENOTYPES]
    if len(genotypes.shape) == 3:
        variables[_DOSAGES] = replace(
            genotypes,
            shape=genotypes.shape[:2],
            dtype=FLOAT32,
            open=partial(_DosageReader, container),
            dims=_CALL_DIMS,
            default=True,
            notes=(f"A dosage counts the alleles in {_GENOTYPES} that are not the reference.",),
        )
        note = (
            "These values say which allele each copy has, and −1 for a missing call is read as a "
            f"number. For dosages with missing values, give dataset {_DOSAGES}."
        )
        variables[_GENOTYPES] = replace(genotypes, candidate=False, notes=(note,))
