"""A small GeoTIFF, written by GDAL."""

import numpy as np
import rasterio
from rasterio.transform import Affine

BANDS = np.random.default_rng(0).normal(size=(4, 6, 9)).astype("f4")
UTM_TRANSFORM = Affine(30, 0, 500_000, 0, -20, 4e6)


def write_geotiff(path, transform=UTM_TRANSFORM, crs="EPSG:32633", raster_type="Area", mask=None):
    profile = {"count": 4, "height": 6, "width": 9, "dtype": "float32"}
    with rasterio.open(path, "w", transform=transform, crs=crs, **profile) as file:
        file.update_tags(AREA_OR_POINT=raster_type)
        file.write(BANDS)
        if mask is not None:
            file.write_mask(mask)
    return path
