"""Compressed files as plain streams, in bounded memory."""

import bz2
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from pretrain_engine.data.text.reading import Unreadable, package

SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")

_BUFFER = 2**16


def _chunks(packed: IO[bytes], suffix: str) -> Iterator[bytes]:
    damage: tuple[type[Exception], ...] = (OSError, zlib.error, lzma.LZMAError)
    try:
        if suffix == ".gz":
            yield from iter(partial(gzip.GzipFile(fileobj=packed).read1, _BUFFER), b"")
        elif suffix in (".zst", ".zstd"):
            zstd = package("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "Reading .zst")
            damage += (zstd.ZstdError,)
            window = {zstd.DecompressionParameter.window_log_max: 31}  # as large as `zstd --long=31` makes
            yield from _every_stream(packed, partial(zstd.ZstdDecompressor, options=window))
        else:
            yield from _every_stream(packed, bz2.BZ2Decompressor if suffix == ".bz2" else lzma.LZMADecompressor)
        if packed.tell() == 0:
            raise EOFError
    except EOFError:
        raise Unreadable("is cut short") from None
    except damage as error:
        raise Unreadable(f"is not sound {suffix} data ({error})") from None


def _every_stream(packed: IO[bytes], new_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Parallel packers write many streams to a file.

    `bz2.open` and `lzma.open` take a damaged one for the file's end, and `zstd.open` refuses padding after one.
    """
    left_over = b""
    while data := left_over or packed.read(_BUFFER):
        left_over = b""
        data = data.lstrip(b"\0")  # padding between streams
        if not data:
            continue
        stream = new_decompressor()
        yield stream.decompress(data, _BUFFER)
        while not stream.eof:
            data = packed.read(_BUFFER) if stream.needs_input else b""
            if stream.needs_input and not data:
                raise EOFError
            yield stream.decompress(data, _BUFFER)
        left_over = stream.unused_data


class _Unpacked(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._ready = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        ready = self._ready or next(self._chunks, b"")
        count = min(len(buffer), len(ready))
        buffer[:count] = ready[:count]
        self._ready = ready[count:]
        return count


def unpacked(packed: IO[bytes], suffix: str | None) -> IO[bytes]:
    if suffix:
        return io.BufferedReader(_Unpacked(_chunks(packed, suffix)), _BUFFER)
    return packed
