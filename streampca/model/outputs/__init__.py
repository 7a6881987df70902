"""The outputs of transform, reconstruct and export: arrays, files and their labels."""
