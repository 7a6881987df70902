"""Matrices of 2-bit codes, which are multiplied by table look-up without being unpacked.

Each column has four *levels*: the values that its codes stand for. A *group* is four consecutive
columns, whose codes share one byte in each row.
"""

LEVEL_COUNT = GROUP_SIZE = 4
SWEEP_GROUP_COUNT = 4
"""The groups that a kernel processes in one sweep over the rows."""
LEVEL_BYTES = 3 * LEVEL_COUNT * 8
"""What a panel holds for each column: its levels, with their counts and their total weights."""
