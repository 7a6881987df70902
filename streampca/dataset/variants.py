"""The variants that a genotype fit excludes, by plink2's rules."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from streampca.basics import Array
from streampca.dataset.dataset import Dataset
from streampca.errors import OptionError
from streampca.options import Options, spelling
from streampca.readers.catalog import VariantLoci
from streampca.readers.labels import Axes, format_names
from streampca.readers.labels.groups import get_natural_sort_key

# plink2 keeps the pseudoautosomal regions (XY, PAR1, PAR2), unplaced variants and other contigs.
_NON_AUTOSOME_NAMES = frozenset({"X", "Y", "M", "MT", "0X", "0Y", "0M"})
_NON_AUTOSOME_HUMAN_CODES = frozenset({"23", "24", "26"})
_MAX_HUMAN_CODE = 28


class VariantFilter(NamedTuple):
    mask: Array
    """True for each feature that remains."""
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    """The `notes` that rest on an assumption about the species."""


def _normalize_chromosome(name: str) -> str:
    return name.upper().removeprefix("CHR")


def _find_non_autosomes(
    chromosomes: Collection[str], loci: VariantLoci, source_name: str
) -> set[str]:
    """Return the `chromosomes` that are X, Y or MT, by name or by PLINK's code for humans."""
    codes = {name: _normalize_chromosome(name) for name in chromosomes}
    excluded_codes = _NON_AUTOSOME_NAMES
    if "X" not in codes.values():  # otherwise 23 is an autosome of another species
        max_code = max((int(code) for code in codes.values() if code.isdecimal()), default=0)
        if max_code > _MAX_HUMAN_CODE:
            raise OptionError(
                f"{spelling.format_option('scale_by', 'binomial')} uses only autosomes, but "
                f"{source_name} has chromosome {max_code}, so its codes are not human and X cannot "
                f"be identified. Name the autosomes with {spelling.format_option('select')}, as in "
                f"{loci.chromosome_coordinate}=FIRST:LAST."
            )
        excluded_codes |= _NON_AUTOSOME_HUMAN_CODES
    return {name for name, code in codes.items() if code in excluded_codes}


def _match_non_autosomes(
    features: Axes, loci: VariantLoci, source_name: str
) -> tuple[Array, list[str]]:
    """Return a mask of the non-autosomal `features`, and the names of their chromosomes."""
    coordinate = features.coordinates[loci.chromosome_coordinate]
    labels = set[Any]().union(*(batch.tolist() for batch in coordinate.iterate_batches()))
    names = {label: label for label in labels}
    if loci.read_contig_names:
        contigs = dict(enumerate(loci.read_contig_names()))
        names = {label: str(contigs.get(label, "")) for label in labels}
    excluded_names = _find_non_autosomes(set(names.values()), loci, source_name)
    excluded_labels = [label for label in labels if names[label] in excluded_names]
    if not excluded_labels:
        return np.zeros(features.size, bool), []
    masks = [np.isin(batch, excluded_labels) for batch in coordinate.iterate_batches()]
    mask = features.broadcast(coordinate.dims, features.reshape_batches(coordinate, masks))
    return mask, sorted(excluded_names, key=get_natural_sort_key)


def filter_variants(dataset: Dataset, options: Options) -> VariantFilter | None:
    """Return the filter for a fit on `dataset`, or None if it excludes no feature."""
    features, source_name = dataset.features, dataset.source.source_name
    if (loci := dataset.selected_inputs[0].variable.variant_loci) is None:
        return None
    mask, notes, warnings = np.ones(features.size, bool), [], []
    if position := features.coordinates.get(loci.position_coordinate):
        mask &= ~features.broadcast(position.dims, position.load() < 0)
        if excluded_count := np.count_nonzero(~mask):
            notes.append(f"Excluded {excluded_count:,} variant(s) with a negative position.")
    chromosome = loci.chromosome_coordinate
    is_unselected = chromosome in features.coordinates and chromosome not in (options.select or {})
    if options.scale_by == "binomial" and is_unselected:
        is_non_autosomal, names = _match_non_autosomes(features, loci, source_name)
        if excluded_count := np.count_nonzero(mask & is_non_autosomal):
            note = (
                f"Excluded {excluded_count:,} non-autosomal variant(s), on {format_names(names)}. "
            )
            if _NON_AUTOSOME_HUMAN_CODES.isdisjoint(map(_normalize_chromosome, names)):
                note += f"To choose the chromosomes, give select {chromosome}=LIST."
            else:
                note += (
                    "Human chromosome codes were assumed: 23 is X, 24 is Y and 26 is MT. To keep "
                    f"them for another species, give select {chromosome}=FIRST:LAST."
                )
                warnings.append(note)
            notes.append(note)
        mask &= ~is_non_autosomal
    return VariantFilter(mask, tuple(notes), tuple(warnings)) if notes else None
