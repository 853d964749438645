import pytest
import torch

from support.native import BUILDS


@pytest.fixture(params=BUILDS)
def build(request):
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)  # so that work divides unevenly
    yield request.param
    torch.set_num_threads(threads)
