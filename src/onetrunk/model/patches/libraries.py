"""Changes to torch, transformers and bitsandbytes. Each lasts only as long as its block of code."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from safetensors import safe_open
from transformers import masking_utils, modeling_utils
from transformers.integrations import hub_kernels, sdpa_attention
from transformers.utils import logging as transformers_logging

from onetrunk.model.kv_cache.shared_keys import attend_to_either

Change = Callable[[], AbstractContextManager[None]]


def _process_wide(change: Callable[[], Iterator[None]]) -> Change:
    """Make a context that the first thread enters and the last leaves, since all share the library.

    A reward model may run on a thread of its own.
    """
    lock, entered, users = threading.Lock(), ExitStack(), [0]

    @contextmanager
    @wraps(change)
    def shared() -> Iterator[None]:
        with lock:
            if not users[0]:
                entered.enter_context(contextmanager(change)())
            users[0] += 1
        try:
            yield
        finally:
            with lock:
                users[0] -= 1
                if not users[0]:
                    entered.close()

    return shared


def _replace(namespace: Any, name: str, value: Any) -> Iterator[None]:
    own, namespace[name] = namespace[name], value
    yield
    namespace[name] = own


@_process_wide
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA to the flash and memory-efficient kernels.

    On Hopper and Blackwell it prefers cuDNN, which spends about half a second on a plan for each
    new shape, and nearly every micro-batch has one. That has also given NaN gradients under an
    explicit mask (pytorch/pytorch#196678).
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(was_enabled)


_keeps_to_torch = ContextVar("keeps_to_torch", default=False)


@contextmanager
def without_package_kernels() -> Iterator[None]:
    """Keep transformers from `fla` and its like, in this thread alone."""
    token = _keeps_to_torch.set(True)
    try:
        with _asking_the_thread():
            yield
    finally:
        _keeps_to_torch.reset(token)


@_process_wide
def _asking_the_thread() -> Iterator[None]:
    """transformers has no option for it, but keeps to torch while a model is exported."""
    yield from _replace(vars(hub_kernels), "is_torchdynamo_exporting", _keeps_to_torch.get)


@_process_wide
def accepting_shared_keys() -> Iterator[None]:
    """Let transformers' `sdpa` function take the keys of a cache that holds each prompt once."""
    yield from _wrap_entries(modeling_utils.ALL_ATTENTION_FUNCTIONS, ["sdpa"], attend_to_either)


def _wrap_entries(registry: Any, names: list[str], wrapper: Callable[..., Any]) -> Iterator[None]:
    """Have each of these functions in one of transformers' registries called by the wrapper."""
    own = dict(registry._local_mapping)
    registry.update({name: partial(wrapper, registry[name]) for name in names})
    yield
    registry._local_mapping = own


class OwnMask(ABC):
    """Stands in for an attention mask, and takes over each call of attention that is given it."""

    @abstractmethod
    def attend(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any: ...


_build_mask: ContextVar[Callable[..., Any] | None] = ContextVar("build_mask", default=None)


@contextmanager
def building_own_masks(build: Callable[..., Any]) -> Iterator[None]:
    """Have `build(function, **options)` answer for transformers' mask functions, in this thread."""
    token = _build_mask.set(build)
    try:
        with _asking_for_masks():
            yield
    finally:
        _build_mask.reset(token)


@_process_wide
def _asking_for_masks() -> Iterator[None]:
    def ask(function: Callable[..., Any], *args: Any, **options: Any) -> Any:
        build = _build_mask.get()
        return function(*args, **options) if build is None else build(function, **options)

    functions = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
    yield from _wrap_entries(functions, list(functions), ask)


@_process_wide
def accepting_own_masks() -> Iterator[None]:
    """Hand a call of any attention function to its mask, if that is an `OwnMask`."""

    def attend(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
        run = partial(mask.attend, function) if isinstance(mask, OwnMask) else function
        return run(*args, **kwargs)

    functions: Any = modeling_utils.ALL_ATTENTION_FUNCTIONS
    find, takes_groups = functions.get_interface, sdpa_attention.use_gqa_in_sdpa
    functions.get_interface = lambda *args, **kwargs: partial(attend, find(*args, **kwargs))

    def needs_no_copies(mask: Any, key: torch.Tensor, *others: Any) -> bool:
        """Unlike CUDA's, the CPU's fused kernel takes grouped queries together with a mask."""
        return key.is_cpu or takes_groups(mask, key, *others)

    yield from _replace(vars(sdpa_attention), "use_gqa_in_sdpa", needs_no_copies)
    del functions.get_interface


@_process_wide
def without_mapped_weights() -> Iterator[None]:
    """Have transformers read one tensor at a time, as it does on Windows. It has no option for it.

    A mapped file would stay resident beside the weights that were converted from it.
    """

    def open_unmapped(*args: Any, **options: Any) -> Any:
        return safe_open(*args, **options | {"backend": "pread"})

    yield from _replace(vars(modeling_utils), "safe_open", open_unmapped)


_FindNames = Callable[[Any], list[str]]
_find_unrounded: ContextVar[_FindNames | None] = ContextVar("find_unrounded", default=None)


@contextmanager
def loading_in_fp32(find: _FindNames) -> Iterator[None]:
    """Load the weights that `find` names in a model as fp32, whatever the precision of the rest."""
    token = _find_unrounded.set(find)
    try:
        with _extending_dtype_plans():
            yield
    finally:
        _find_unrounded.reset(token)


@_process_wide
def _extending_dtype_plans() -> Iterator[None]:
    """transformers takes such names only from the model's class."""
    kind: Any = modeling_utils.PreTrainedModel
    own = kind._get_dtype_plan

    def plan(model: Any, dtype: torch.dtype) -> dict[str, torch.dtype]:
        names = find(model) if (find := _find_unrounded.get()) else []
        return own(model, dtype) | {f"^{name}$": torch.float32 for name in names}

    kind._get_dtype_plan = plan
    yield
    kind._get_dtype_plan = own


@_process_wide
def without_load_report() -> Iterator[None]:
    """Hide the table of alarms that transformers prints for weights that are new on purpose."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    yield
    transformers_logging.set_verbosity(verbosity)


@_process_wide
def without_int8_warnings() -> Iterator[None]:
    """Hide the line that an int8 layer logs at every call that is not in fp16."""

    def is_news(record: logging.LogRecord) -> bool:
        return "inputs will be cast" not in str(record.msg)

    logger = logging.getLogger("bitsandbytes.autograd._functions")
    logger.addFilter(is_news)
    yield
    logger.removeFilter(is_news)
