"""Chat templates: small ones of our own, named `own-*`, and publishers'.

Those are not ours to ship, so the cases that need them may skip.
"""

import os
from pathlib import Path

import pytest

from support.paths import DATA, ROOT

_OWN = DATA / "templates"
_DEFAULT = ROOT.parent / "shared/data/templates"
TEMPLATES = Path(os.environ.get("TOKENLANE_TEST_TEMPLATES", _DEFAULT))
_MISSING = "set TOKENLANE_TEST_TEMPLATES to a folder of publishers' chat templates"
# It renders no text message at all.
NO_MESSAGES = "template_kimi_audio"


def template_names(without=None):
    names = [path.stem for path in sorted(TEMPLATES.glob("*.jinja")) if path.stem != without]
    own = sorted(path.stem for path in _OWN.glob("*.jinja"))
    return own + (names or [pytest.param("", marks=pytest.mark.skip(reason=_MISSING))])


def template_source(name):
    path = (_OWN if name.startswith("own-") else TEMPLATES) / f"{name}.jinja"
    if not path.is_file():
        pytest.skip(_MISSING)
    return path.read_text()
