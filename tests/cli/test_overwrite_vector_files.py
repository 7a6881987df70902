"""An output never replaces a file that the same job reads as a vector."""

from pathlib import Path

import pytest

import streampca
from tests import stores
from tests.reference import make_factor_data


@pytest.mark.parametrize(
    "command",
    [
        "fit x.npy --regress-out pcs.nc:scores --scores pcs.nc",
        "fit x.npy --color-by pcs.nc:scores --scores pcs.nc",
        "fit x.npy --feature-multiplier run/model.zarr:std --out run",
        "transform run x.npy --regress-out pcs.nc:scores --out pcs.nc",
    ],
)
def test_overwrite_refuses_a_vector_file(command, shell):
    streampca.fit(stores.write_npy(make_factor_data(40, 5)), 1).transform("x.npy", "pcs.nc")
    shell("fit", "x.npy", "--regress-out", "pcs.nc:scores", "--no-plots", "--out", "run")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert "would change the input" in shell(*command.split(), "--overwrite", status=2).err
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
