"""Publishers' chat templates. They are not ours to ship, so tests that need them may skip."""

import os
from pathlib import Path

import pytest

_DEFAULT = Path(__file__).parents[3] / "shared/data/templates"
TEMPLATES = Path(os.environ.get("TOKENLANE_TEST_TEMPLATES", _DEFAULT))
_MISSING = "set TOKENLANE_TEST_TEMPLATES to a folder of publishers' chat templates"
_NOT_SERVED = pytest.mark.xfail(strict=True, reason="this template is not fully served yet")
# It renders no text message at all.
NO_MESSAGES = "template_kimi_audio"


def template_names(*known_to_fail):
    """Those known to fail still run, and a test that starts to pass must be taken off its list."""
    names = [
        pytest.param(path.stem, marks=[_NOT_SERVED] * (path.stem in known_to_fail))
        for path in sorted(TEMPLATES.glob("*.jinja"))
    ]
    return names or [pytest.param("", marks=pytest.mark.skip(reason=_MISSING))]


def template_source(name):
    path = TEMPLATES / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(_MISSING)
    return path.read_text()
