"""PLINK 1 filesets: the calls in a .bed, its variants in a .bim, and its people in a .fam."""

import io
from functools import partial

from streampca.basics import FLOAT32, ROWS
from streampca.errors import InputError
from streampca.readers.catalog import Catalog, Variable, VariantLoci
from streampca.readers.filesystems.base import Location
from streampca.readers.formats.plink.calls import HEADER_BYTES, get_packed_shape, open_dosages
from streampca.readers.formats.plink.fileset import SAMPLE_DIM, VARIANT, BimFile, FamFile

_SAMPLE_MAJOR, _VARIANT_MAJOR = b"\0", b"\1"
_NOTE = "A dosage counts the allele in the fifth column of the .bim (A1, or ALT)."


def open_catalog(location: Location) -> Catalog:
    files, path, name = location
    with files.open(path) as file:
        mode = file.read(HEADER_BYTES)[HEADER_BYTES - 1 :]
        size = file.seek(0, io.SEEK_END)
    if mode and mode not in (_SAMPLE_MAJOR, _VARIANT_MAJOR):
        raise InputError(
            f"{name} is a PLINK 2 .pgen file. Convert it with plink2 --pfile PREFIX --make-bed."
        )
    fam, bim = FamFile(location), BimFile(location)
    shape, by_variant = (fam.count, bim.count), mode != _SAMPLE_MAJOR
    record_count, record_bytes = get_packed_shape(shape, by_variant=by_variant)
    if size != (expected := HEADER_BYTES + record_count * record_bytes):
        raise InputError(
            f"{name} has {size:,} bytes, but the {fam.count:,} people in {fam.location.name} "
            f"and the {bim.count:,} variants in {bim.location.name} need {expected:,}. "
            "One of the three is truncated, edited or from another fileset. Copy them again."
        )
    locations = (location, bim.location, fam.location)
    dosages = Variable(
        shape,
        FLOAT32,
        partial(open_dosages, locations, shape, by_variant=by_variant),
        layout=f"2 bits a call, {'variant' if by_variant else 'sample'}-major",
        dims=(SAMPLE_DIM, VARIANT),
        coordinates=fam.get_coordinates() | bim.get_coordinates(),
        sample_axes=(ROWS,),
        notes=(_NOTE,),
        is_split_by_features=True,
        variant_loci=VariantLoci("chromosome", "position"),
    )
    return Catalog(name, {"": dosages})
