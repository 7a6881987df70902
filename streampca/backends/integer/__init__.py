"""Products of 16-bit integers, which a processor forms at twice the rate of float32.

A *run* is up to 512 lines whose products are summed in 32 bits. A *strip* is a run of as many
columns as fill two registers. A *step* is what one integer stands for in a column of a run.
"""
