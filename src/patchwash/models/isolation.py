"""Run other people's code without its side effects or its tracebacks."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np
import torch

from patchwash.errors import PatchwashError


@contextmanager
def isolated(failure: str) -> Iterator[None]:
    """Keep the random state and standard output; turn any error into one line after `failure`."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"), redirect_stdout(sys.stderr):
            yield
    except PatchwashError:
        raise
    except (Exception, SystemExit) as error:  # a script may parse arguments when imported
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        cause = f"{type(error).__name__}: {' '.join(lines[:3])[:300]}"
        raise PatchwashError(f"{failure}: {cause}") from error
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
