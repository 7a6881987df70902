"""Record or interrupt the block reads of a job that opens its own input, as a command does."""

import contextlib

import pytest

from streampca.execution import block_reading


@contextlib.contextmanager
def record_reads(trigger_count=None, action=None):
    """Yield a list that receives the (rows, columns) slices of each block read in this process.

    Before read number `trigger_count`, call `action`, or raise KeyboardInterrupt if it is None.
    """
    reads, read_block = [], block_reading._read_with_retries

    def record_and_read(source, rows, columns, buffer_pool):
        reads.append((rows, columns))
        if len(reads) == trigger_count:
            if action is None:
                raise KeyboardInterrupt
            action()
        return read_block(source, rows, columns, buffer_pool)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block_reading, "_read_with_retries", record_and_read)
        yield reads
