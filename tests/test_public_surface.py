"""What was released stays: names, signatures, flags, keys, routes and metrics."""

from support.paths import DATA
from support.surface import surface


def test_nothing_that_was_released_is_gone_or_changed():
    """At a release, add the new lines of `support/surface.py` to the file. Never take one out."""
    released = set((DATA / "released_surface.txt").read_text().splitlines())
    assert sorted(released - surface()) == []
