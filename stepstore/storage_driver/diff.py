"""A diff, which is body format 1: a zstd frame, with the contents of earlier blobs as its prefix."""

import io
import re
import sys
from collections.abc import Iterator, Sequence

from stepstore._util.concurrency import LARGE

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

FORMAT = 1

_SHORTEST_PREFIX = 8
_MAX_WINDOW_LOG = 31
_LEAST_NEW_BYTES = 1024
# Given a whole value, zstd's bindings hold their output twice. Larger ones go piece by piece.
_PIECE = 16 * 1024 * 1024
# Beyond this, zstd's ordinary match tables forget the start of the prefix.
_LONG_DISTANCE = 256 * 1024
# A large value mostly grows at its end. A body then only says how long a start it shares with its
# base, so that zstd need not scan that part. The first bytes hold lengths, so they are not shared.
_SHARED_START = b"S"
_UNSHARED_HEAD = 64
_PREFIX_BEFORE_END = 256 * 1024
_COMPARED_AT_ONCE = 64 * 1024
# JSON may repeat the text of a binary base, as when a workflow returns its graph's state. The prefix
# is then that base with JSON's escapes, which would otherwise break every match.
_ESCAPED = b"J"
_ESCAPES = ((b"\\", b"\\\\"), (b'"', b'\\"'), (b"\n", b"\\n"), (b"\r", b"\\r"), (b"\t", b"\\t"))
_ESCAPE = re.compile(rb'\\[\\"nrt]')
_PROBE = 48


def encode(content: bytes, bases: Sequence[bytes]) -> bytes:
    end = _UNSHARED_HEAD
    base = memoryview(bases[0] if bases else b"")
    while end + _COMPARED_AT_ONCE <= len(base) and content.startswith(
        base[end : end + _COMPARED_AT_ONCE], end
    ):
        end += _COMPARED_AT_ONCE
    if end <= _PREFIX_BEFORE_END:
        if bases and _is_escaped_from(content, bases[0]):
            return _ESCAPED + _compress(content, list(map(_escaped, bases)))
        return _compress(content, bases)
    frame = _compress(
        content[:_UNSHARED_HEAD] + content[end:], [bases[0][end - _PREFIX_BEFORE_END :], *bases[1:]]
    )
    return _SHARED_START + end.to_bytes(4) + frame


def decode(body: bytes, bases: Sequence[bytes], size: int) -> bytes:
    """The content of a body. Raises ValueError unless that is exactly `size` bytes."""
    if body.startswith(_ESCAPED):
        return _decompress(body[1:], list(map(_escaped, bases)), size)
    if not body.startswith(_SHARED_START):
        return _decompress(body, bases, size)
    end = int.from_bytes(body[1:5])
    if not (bases and _PREFIX_BEFORE_END < end <= min(size, len(bases[0]))):
        raise ValueError("it shares more than its base holds")
    rest = _decompress(
        body[5:], [bases[0][end - _PREFIX_BEFORE_END :], *bases[1:]], size - end + _UNSHARED_HEAD
    )
    return b"".join(
        [
            rest[:_UNSHARED_HEAD],
            memoryview(bases[0])[_UNSHARED_HEAD:end],
            memoryview(rest)[_UNSHARED_HEAD:],
        ]
    )


def unescaped(probe: bytes) -> bytes:
    """A short piece of JSON as a binary format would hold it."""
    plain = {escape: character for character, escape in _ESCAPES}
    return _ESCAPE.sub(lambda found: plain[found[0]], probe)


def _escaped(base: bytes) -> bytes:
    for character, escape in _ESCAPES:
        base = base.replace(character, escape)
    return base


def _is_escaped_from(content: bytes, base: bytes) -> bool:
    for start in (len(content) * eighth // 8 for eighth in (4, 2, 6)):
        if found := _ESCAPE.search(content, start, start + 4096):
            probe = content[found.start() : found.start() + _PROBE]
            if probe in base:
                return False
            if unescaped(probe)[:-1] in base:
                return True
    return False


def _compress(content: bytes, bases: Sequence[bytes]) -> bytes:
    prefix = b"".join(bases)
    reach = len(prefix) + len(content)
    parameter = zstd.CompressionParameter
    # New content makes up most of the stored bytes, so it gets a higher compression level.
    is_new = reach <= LARGE and (not prefix or len(content) - len(prefix) >= _LEAST_NEW_BYTES)
    options: dict[int, int] = {
        parameter.compression_level: 6 if is_new else 3,
        parameter.window_log: min(max(reach.bit_length(), 10), _MAX_WINDOW_LOG),
        parameter.enable_long_distance_matching: reach > _LONG_DISTANCE,
    }
    if len(content) <= _PIECE:
        return zstd.compress(content, options=options, zstd_dict=_as_prefix(prefix))
    compressor, body = zstd.ZstdCompressor(None, options, _as_prefix(prefix)), io.BytesIO()
    compressor.set_pledged_input_size(len(content))
    for piece in _pieces(content):
        body.write(compressor.compress(piece))
    body.write(compressor.flush())
    return body.getvalue()


def _decompress(body: bytes, bases: Sequence[bytes], size: int) -> bytes:
    decompressor = zstd.ZstdDecompressor(
        _as_prefix(b"".join(bases)), {zstd.DecompressionParameter.window_log_max: _MAX_WINDOW_LOG}
    )
    try:
        if size <= _PIECE:
            content = decompressor.decompress(body, max_length=size + 1)
        else:
            content = _decode_pieces(decompressor, body, size + 1)
    except zstd.ZstdError as error:
        raise ValueError(str(error)) from error
    if len(content) != size or not decompressor.eof:
        raise ValueError("its length is wrong")
    return content


def _decode_pieces(decompressor: zstd.ZstdDecompressor, body: bytes, limit: int) -> bytes:
    content, pieces = io.BytesIO(), _pieces(body)
    while not decompressor.eof and content.tell() < limit:
        piece = next(pieces, None) if decompressor.needs_input else b""
        if piece is None:
            break
        content.write(decompressor.decompress(piece, max_length=_PIECE // 4))
    return content.getvalue()


def _pieces(data: bytes) -> Iterator[memoryview]:
    view, step = memoryview(data), _PIECE // 4
    return (view[start : start + step] for start in range(0, len(data), step))


def _as_prefix(prefix: bytes) -> tuple[zstd.ZstdDict, int] | None:
    return zstd.ZstdDict(prefix, is_raw=True).as_prefix if len(prefix) >= _SHORTEST_PREFIX else None
