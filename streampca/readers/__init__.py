"""File formats, conventions, Python objects, chunk decoding and file systems."""
