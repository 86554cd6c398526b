import importlib.util

import pytest
import torch

from tests.sampling.helpers import Backend

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def triton_backend():
    return Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")
