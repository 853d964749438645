import pytest

from support.models import SMOL
from tokenlane.model_files import load_model_info


@pytest.fixture(scope="session")
def smol():
    return load_model_info(SMOL)
