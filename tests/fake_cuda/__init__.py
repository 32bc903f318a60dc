"""A CUDA device whose kernels run on the CPU, for a CPU build of torch. It needs g++.

It takes every branch that onetrunk and its libraries take on a GPU. It uses CUDA's autocast lists,
refuses mixed devices, counts operators and host waits, and replays graphs, which may neither wait
nor read freed memory. It knows nothing of real kernels, streams, memory use, NCCL, sparse
gradients, bitsandbytes' kernels or `torch.compile`.
"""

import importlib
import os
from contextlib import contextmanager
from dataclasses import dataclass

from fake_cuda import graphs, operators, runtime
from fake_cuda.native import library

# These look for a driver or a compiler if they see a GPU while they are imported.
_IMPORTED_FIRST = ("torch._dynamo", "transformers.modeling_utils", "peft", "bitsandbytes")


def install():
    """Give this process the device, for good."""
    # Another thread could see a tensor while it is relabelled.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"
    modules = {name: importlib.import_module(name) for name in _IMPORTED_FIRST}
    modules["transformers.modeling_utils"].caching_allocator_warmup = lambda *_: None
    operators.install()
    library().install()
    runtime.install()


@dataclass
class Work:
    operators: int = 0  # that would launch a kernel, those in graphs included
    waits: int = 0  # of the host for the device
    captures: int = 0
    replays: int = 0


@contextmanager
def counting():
    """The counts are filled in when the block ends."""
    before, work = _totals(), Work()
    yield work
    vars(work).update({name: total - before[name] for name, total in _totals().items()})


def _totals():
    return {
        "operators": library().count_operators() - graphs.counts["copies"],
        "waits": library().count_waits(),
        "captures": graphs.counts["captures"],
        "replays": graphs.counts["replays"],
    }
