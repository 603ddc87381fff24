"""Parse numbers as people type them, with either decimal mark and any usual thousands separator."""

import re
import unicodedata


def parse_number(text: str) -> dict[str, float]:
    """Return the value of `text` under each decimal mark, `.` or `,`, that gives a valid number.

    The result is empty if `text` is no number, and has two different values if it is ambiguous, as `1,234` is.
    """
    text = unicodedata.normalize("NFKC", text).strip().replace("−", "-").replace("’", "'")
    values = {}
    for decimal_mark, group_mark in (".,", ",."):
        grouped = rf"[1-9]\d{{0,2}}(?P<group>[ '{group_mark}])(?:(?:\d{{3}}(?P=group))*|(?:\d\d(?P=group))*)\d{{3}}"
        pattern = rf"[-+]?(?:(?:{grouped}|\d+)(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE][-+]?\d{{1,2}})?"
        if re.fullmatch(pattern, text):
            values[decimal_mark] = float(re.sub(f"[ '{group_mark}]", "", text).replace(",", "."))
    return values
