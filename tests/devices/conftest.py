import os
import runpy
from pathlib import Path

import pytest
import torch

PRETENDING = bool(os.environ.get("PRETEND_GPU"))
if PRETENDING:
    _keeps_its_kernels = runpy.run_path(str(Path(__file__).with_name("pretend_gpu.py")))


@pytest.fixture
def device():
    """A device other than the CPU: CUDA, or the pretend one in test_pretend.py's process."""
    if not PRETENDING and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device; test_pretend.py runs it on a pretend one")
    return torch.device("pretend" if PRETENDING else "cuda", 0)
