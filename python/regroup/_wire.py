"""JSON lines. Importing `json` would cost every rank 10 ms, so this uses only its C half."""

from __future__ import annotations

import _json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

PROTOCOL_VERSION = 1
MAX_FRAME_BYTES = 64 * 1024 * 1024


class _Dialect:
    strict = True
    object_hook = object_pairs_hook = None
    parse_float = parse_constant = float
    parse_int = int


_scan = _json.make_scanner(_Dialect())  # type: ignore[arg-type]


def _text(value: object) -> str:
    if isinstance(value, str):
        return _json.encode_basestring_ascii(value)
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int):
        return int.__repr__(value)
    if isinstance(value, float):
        if value - value == 0:
            return float.__repr__(value)
        return '"NaN"' if value != value else '"Infinity"' if value > 0 else '"-Infinity"'
    if isinstance(value, dict):
        return "{" + ",".join([f"{_text(str(key))}:{_text(item)}" for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(_text, value)) + "]"
    raise TypeError(f"a {type(value).__name__} has no JSON form")


def encode(message: Message) -> bytes:
    """One frame. NaN and the infinities travel as text."""
    frame = _text(message).encode("ascii") + b"\n"
    if len(frame) > MAX_FRAME_BYTES:
        raise ValueError(f"a message of {len(frame)} bytes is over the limit of {MAX_FRAME_BYTES}")
    return frame


def decode(line: bytes | bytearray) -> Message:
    message: Message = _scan(line.decode(), 0)[0]
    return message
