"""What passes between a host and one of its processes: a number that names the call, and a pickle."""

import struct

HEADER = struct.Struct("!QQ")
"""The call's number, and the size of what follows."""


class CallFailed(Exception):
    """The called function raised. Only the text travels, since the user's own exception may not unpickle."""


class ProcessLost(Exception):
    """The process ended before it answered."""


def framed(number: int, payload: bytes) -> bytes:
    return HEADER.pack(number, len(payload)) + payload
