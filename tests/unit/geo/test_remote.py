"""Credentials are removed from URLs."""

import pytest

from gmb.geo.remote import redact_url


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:SECRET@example.org/a.tif?sig=SECRET failed", "https://example.org/a.tif failed"),
        ("a.tif?sig=SECRET, band 1", "a.tif band 1"),
        ("Is the disk full? Check it.", "Is the disk full? Check it."),
    ],
)
def test_secrets_are_removed_from_text(text, expected):
    assert redact_url(text) == expected
