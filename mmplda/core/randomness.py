"""Randomness as a function of a key such as (seed, step, process, purpose).

No generator's state is carried from one use to the next. So a new loss term changes no other
term's random numbers, and a resumed run reproduces an uninterrupted one.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """Returns a 64-bit seed that depends only on ``key``, such as ``(0, step, "teacher")``."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


@contextmanager
def preserve_rng_states() -> Iterator[None]:
    """Restores the states of the global generators of Python, NumPy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()), device_type="cuda"):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def reseed(*key: int | str) -> None:
    """Seeds the global generators, which dropout and OpenMMLab's transforms use, from ``key``."""
    seed = derive_seed(*key)
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    # torch.manual_seed would record a stack trace for each kind of device that is not in use.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)
    elif torch.backends.mps.is_available():
        torch.mps.manual_seed(seed)
