"""Keeping torch's attention away from cuDNN.

On Hopper and Blackwell, SDPA prefers cuDNN, which spends about half a second on a plan for each
new shape, and nearly every micro-batch has one. It has also given NaN gradients under an explicit
mask (pytorch/pytorch#196678). The flash and memory-efficient kernels have neither fault.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

# The switch is the whole process's, and a reward model may run on a thread of its own.
_lock = threading.Lock()
_users = 0
_was_enabled = False


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Switch cuDNN attention off, until the last thread that asked for that is done."""
    global _users, _was_enabled
    with _lock:
        if not _users:
            _was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
            torch.backends.cuda.enable_cudnn_sdp(False)
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                torch.backends.cuda.enable_cudnn_sdp(_was_enabled)
