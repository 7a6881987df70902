"""Read a text file, which may be compressed, in blocks of complete rows."""

import bz2
import contextlib
import csv
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from compression import zstd
from typing import IO, Any

from streampca.errors import InputError
from streampca.options.read_options import WHITESPACE, TextOptions, format_hint
from streampca.readers.filesystems.base import Location

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
ENGINE_HINT = "For a binary format, read_options needs engine=NAME, such as rasterio for ENVI."
_MAX_LINE_LENGTH = 16 << 20
_MAX_QUOTED_LENGTH = 1 << 20
_EXTRA_SPACES = re.compile(r'("[^"]*")|^ +| +$|( ) +', re.MULTILINE)


@contextlib.contextmanager
def open_text(location: Location, encoding: str = "utf-8") -> Iterator[IO[str]]:
    """Open `location` as text with universal newlines, positioned after any byte order mark."""
    with location.files.open(location.path) as file:
        signature = file.read(8)
        file.seek(0)
        streams = (f(file) for magic, f in _DECOMPRESSORS.items() if signature.startswith(magic))
        try:
            codec = "utf-8-sig" if encoding == "utf-8" else encoding
            yield io.TextIOWrapper(next(streams, file), codec)
        except UnicodeDecodeError as error:
            raise InputError(
                f"{location.name} is not {encoding} text, at "
                f"{error.object[max(0, error.start - 20) : error.end + 20]!r}. Save it as UTF-8, "
                f"or give {format_hint('encoding', 'cp1252', 'utf-16')}."
                + (f" {ENGINE_HINT}" if location.path.lower().endswith(".dat") else "")
            ) from None


def read_blocks(
    location: Location, options: TextOptions, block_length: int, start_line: int = 0
) -> Iterator[tuple[int, str]]:
    """Yield (count of preceding lines, about `block_length` characters of complete rows).

    Comments, `skiprows` and the first `start_line` lines are blanked, which keeps line numbers.
    """
    line_count, skipped_end = 0, max(start_line, max(options.skiprows, default=-1) + 1)
    with open_text(location, options.encoding) as file:
        while text := file.read(block_length):
            lines, quote_count, length = [text], text.count('"') if '"' in text else 0, 0
            while not length or (quote_count % 2 and length < _MAX_QUOTED_LENGTH):
                if not (line := file.readline(_MAX_LINE_LENGTH)):
                    break
                if len(line) == _MAX_LINE_LENGTH:
                    raise InputError(
                        f"{location.name} has a line of over {_MAX_LINE_LENGTH:,} characters. "
                        "Store the table in a binary format, such as HDF5 or .npy."
                    )
                lines.append(line)
                quote_count, length = quote_count + line.count('"'), length + len(line)
            text = "".join(lines)
            if line_count < skipped_end:
                text = "\n".join(
                    "" if index < start_line or index in options.skiprows else line
                    for index, line in enumerate(text.split("\n"), line_count)
                )
            if options.comment and options.comment in text:
                text = re.sub(rf'("[^"\n]*")|{re.escape(options.comment)}.*', r"\1", text)
            yield line_count, text.replace("\t", " ") if options.sep == WHITESPACE else text
            line_count += text.count("\n")


def normalize_separator(text: str, sep: str) -> tuple[str, str]:
    """Return (text, one-character delimiter). For `WHITESPACE`, runs of spaces are collapsed."""
    if sep != WHITESPACE:
        return text, sep
    is_padded = " " in (text[:1], text[-1:]) or any(run in text for run in ("  ", " \n", "\n "))
    return _EXTRA_SPACES.sub(r"\1\2", text) if is_padded else text, " "


def split_rows(text: str, sep: str, *, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield (1-based number of its last line, stripped cells) for each row that is not blank."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    text, delimiter = normalize_separator(text, sep)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=strict)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]) or len(cells) > 1:
            yield reader.line_num, cells
