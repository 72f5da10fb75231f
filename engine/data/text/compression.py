"""Compressed files as plain streams, in bounded memory.

Python's readers for bz2 and xz stop silently at a damaged later stream, and zstandard's at a
truncated frame. So their decompressors are driven from here.
"""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from typing import IO, Any

from pretrain_engine.data.text.reading import Unreadable, package

_BUFFER = 2**16
_ZSTD_FEED = 2**9  # it takes no limit on its output, and this many bytes unpack to 16 MiB at most


def _zstd() -> Any:
    # A window as large as `zstd --long=31` makes.
    return package("zstandard", "Reading .zst").ZstdDecompressor(max_window_size=2**31).decompressobj()


_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".zst": _zstd,
    ".zstd": _zstd,
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
}
SUFFIXES = (".gz", *_DECOMPRESSORS)


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: IO[bytes], suffix: str) -> None:
        self._packed, self._suffix, self._ready = packed, suffix, memoryview(b"")
        self._gzip = gzip.GzipFile(fileobj=packed) if suffix == ".gz" else None
        self._stream: Any = None if self._gzip else _DECOMPRESSORS[suffix]()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            while not self._ready:
                if (more := self._more()) is None:
                    return 0
                self._ready = memoryview(more)
        except EOFError:
            raise Unreadable("is cut short") from None
        except Exception as error:
            if not isinstance(error, OSError | zlib.error | lzma.LZMAError) and type(error).__name__ != "ZstdError":
                raise
            raise Unreadable(f"is not sound {self._suffix} data ({error})") from None
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count

    def _more(self) -> bytes | None:
        """None at the end."""
        if self._gzip:
            if not (data := self._gzip.read1(_BUFFER)) and self._packed.tell() == 0:
                raise EOFError
            return data or None
        is_limited = hasattr(self._stream, "needs_input")
        feed = _BUFFER if is_limited else _ZSTD_FEED
        if self._stream.eof:  # another stream may follow, after padding
            data = self._stream.unused_data.lstrip(b"\0")
            while not data:
                if not (data := self._packed.read(feed)):
                    return None
                data = data.lstrip(b"\0")
            self._stream = _DECOMPRESSORS[self._suffix]()
        elif is_limited and not self._stream.needs_input:
            data = b""
        elif not (data := self._packed.read(feed)):
            raise EOFError
        return bytes(self._stream.decompress(data, _BUFFER) if is_limited else self._stream.decompress(data))


def unpacked(packed: IO[bytes], suffix: str | None) -> IO[bytes]:
    return io.BufferedReader(_Unpacked(packed, suffix), _BUFFER) if suffix else packed
