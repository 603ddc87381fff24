"""Decode the text files that users supply."""

import math

from gmb.errors import GmbError

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
"""Windows' "ANSI" is cp1252. Other code pages cannot be identified reliably in a short file."""


def decode_text(data: bytes, name: object) -> str:
    """Decode `data` and drop its byte order mark. Newlines are kept as they are. `name` is for the error message."""
    from charset_normalizer import from_bytes

    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise GmbError(f"{name} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    # The library's own ranking sometimes prefers cp1252 for valid UTF-8.
    return str(min(matches, key=lambda match: match.encoding == "cp1252"))
