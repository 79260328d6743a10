import os
import subprocess
import sys
from pathlib import Path


def test_the_device_tests_pass_on_the_pretend_gpu():
    here = Path(__file__)
    command = [sys.executable, "-m", "pytest", "-q", here.parent, "--ignore", here]
    run = subprocess.run(command, env=os.environ | {"PRETEND_GPU": "1"}, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()[-8000:]
