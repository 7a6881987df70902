"""Fit every 16×16 patch of scikit-learn's two sample images (1.6 GB) with memory=256MB."""

import subprocess
import sys
from pathlib import Path

import h5py
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_sample_images

PATCH_SHAPE = (16, 16, 3)


def write_patches(path: Path, step: int = 1) -> None:
    """Write image patches at a stride of `step` pixels to the HDF5 dataset "patches" in `path`."""
    images = load_sample_images().images
    patch_grids = [sliding_window_view(image, PATCH_SHAPE)[::step, ::step, 0] for image in images]
    rows = [row for patch_grid in patch_grids for row in patch_grid]
    row_length = len(rows[0])
    with h5py.File(path, "w") as file:
        patches = file.create_dataset("patches", (len(rows) * row_length, *PATCH_SHAPE), "f4")
        for index, row in enumerate(rows):
            patches[index * row_length : (index + 1) * row_length] = row.astype("f4") / 255


def main() -> None:
    output_directory = Path("demo-output")
    output_directory.mkdir(exist_ok=True)
    input_path = output_directory / "patches.h5"
    options = f"--sample-axes 0 -k 24 --memory 256MB --out {output_directory / 'run'} --overwrite"
    try:
        write_patches(input_path)
        print(f"Wrote {input_path.stat().st_size / 1e9:.1f} GB.\n")
        print(f"$ streampca fit {input_path} {options}", flush=True)
        subprocess.run(
            [sys.executable, "-m", "streampca", "fit", input_path, *options.split()], check=True
        )
    finally:
        input_path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
