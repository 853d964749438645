"""Publishers' chat templates. They are not ours to ship, so tests that need them may skip."""

import os
from pathlib import Path

import pytest

_DEFAULT = Path(__file__).parents[3] / "shared/data/templates"
TEMPLATES = Path(os.environ.get("TOKENLANE_TEST_TEMPLATES", _DEFAULT))
_MISSING = "set TOKENLANE_TEST_TEMPLATES to a folder of publishers' chat templates"


def template_names():
    names = sorted(path.stem for path in TEMPLATES.glob("*.jinja"))
    return names or [pytest.param("", marks=pytest.mark.skip(reason=_MISSING))]


def template_source(name):
    path = TEMPLATES / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(_MISSING)
    return path.read_text()
