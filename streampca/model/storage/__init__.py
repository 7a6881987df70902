"""The model format: its encoding, and the Zarr stores and pickles that contain it."""
