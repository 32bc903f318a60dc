"""The outputs and gradients of a model's layers, compared between two ways of running them.

Each layer gets the same input and the same gradient both times. Through a whole model, rounding
would add up, and could send a token to another expert.
"""

from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice
from math import hypot, isfinite
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from onetrunk.core.ops.batching import pad
from onetrunk.core.ops.precision import Numerics
from onetrunk.model.loading import hub
from onetrunk.model.loading.trainable import trains
from onetrunk.model.network.classifier import probe_ids
from onetrunk.model.patches.reroute import Function, blocks_in, reroute

_TOKENS = 80  # more than one chunk of a recurrent kernel
_SAMPLE = 2**16  # elements that are kept of a weight's gradient
_SLACK = 2.5  # times the logits' tolerance, since a gradient is rounded on both passes
_NOISE = 0.1  # of a layer's whole gradient: some weights' own, such as a key bias's, is zero
_TINY = 1e-12

_OUTPUT, _INPUT_GRADIENT = _OF_STATES = "the output", "the input's gradient"

Results = dict[str, Tensor]
Trial = tuple[nn.Module, int]  # a layer, and the rows of the batch


class BlockProbe:
    """Records the layers' outputs and gradients now, as the reference for later runs."""

    def __init__(self, model: Any, numerics: Numerics) -> None:
        self._model = model
        self._numerics = numerics
        self._learns = trains(model)
        self._blocks = list({_kind(block): block for block in blocks_in(model)}.values())
        self._inputs: dict[Trial, Tensor] = {}
        self._expected = self._measure()

    def find_faults(self) -> list[str]:
        found, faults = self._measure(), []
        tolerance = _SLACK * self._numerics.tolerance
        for trial, expected in self._expected.items():
            sizes = {name: plain.norm().item() for name, plain in expected.items()}
            noise = _NOISE * hypot(*(sizes[name] for name in sizes.keys() - _OF_STATES))
            for name, plain in expected.items():
                size = max(sizes[name], 0 if name in _OF_STATES else noise, _TINY)
                error = (found[trial][name] - plain).norm().item()
                if isfinite(size) and not error <= tolerance * size:
                    layer = type(trial[0]).__name__
                    faults.append(f"in {layer}, {name} is off by {error / size:.0%}")
        return faults

    @torch.no_grad()
    def _measure(self) -> dict[Trial, Results]:
        """Read one row, and then a padded batch, since a mask selects other attention kernels."""
        model, numerics, results = self._model, self._numerics, dict[Trial, Results]()
        for inputs in _probe_batches(model):
            routes: dict[nn.Module, Function] = {}
            for block in self._blocks:
                routes[block] = partial(self._run_on_device, block)
                for layer in _layers(block):
                    routes[layer] = partial(self._run, layer, inputs["attention_mask"], results)
            autocast = torch.autocast(numerics.device.type, numerics.dtype, numerics.is_mixed)
            with reroute(routes), autocast:
                model.base_model(**inputs)
        return results

    def _run_on_device(self, block: nn.Module, forward: Function, *args: Any, **kwargs: Any) -> Any:
        """Run one block on the device, since a model to be sharded is still on the host."""
        home, device = self._numerics.device, self._numerics.final_device
        if home == device:
            return forward(*args, **kwargs)
        args, kwargs = tree_map_only(Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        block.to(device)
        try:
            with torch.autocast(device.type, self._numerics.dtype, self._numerics.is_mixed):
                output = forward(*args, **kwargs)
        finally:
            block.to(home)
        return tree_map_only(Tensor, lambda tensor: tensor.to(home), output)

    def _run(
        self,
        layer: nn.Module,
        mask: Tensor,
        results: dict[Trial, Results],
        forward: Function,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        given = next(filter(_is_states, (*args, *kwargs.values())), None)
        if given is None or (trial := (layer, len(mask))) in results:
            return forward(*args, **kwargs)
        states = self._inputs.setdefault(trial, given.clone()).detach().requires_grad_(self._learns)
        with torch.set_grad_enabled(self._learns):
            own = states.clone()  # some layers write to their input
            args, kwargs = tree_map_only(Tensor, lambda t: own if t is given else t, (args, kwargs))
            whole = forward(*args, **kwargs)
            output = next(filter(_is_states, tree_leaves(whole)))
            if output.shape[:-1].numel() == mask.numel():  # kernels may put anything in padding
                output = output.where(mask.to(output.device).bool().view(*output.shape[:-1], 1), 0)
            results[trial] = {_OUTPUT: output.detach().to(torch.float32, copy=True)}
            if self._learns:
                results[trial] |= _compute_gradients(layer, states, output)
        return tree_map_only(Tensor, Tensor.detach, whole)


def _compute_gradients(layer: nn.Module, states: Tensor, output: Tensor) -> Results:
    weights = {name: weight for name, weight in layer.named_parameters() if weight.requires_grad}
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output)
    # The term that is always 0 lets a kernel without a backward pass show as a gradient of 0.
    loss = (output * direction).float().mean(-2).sum() + 0 * states.flatten()[0]
    with torch.autocast(output.device.type, enabled=False):
        of_states, *of_weights = torch.autograd.grad(
            loss, [states, *weights.values()], materialize_grads=True
        )
    return {_INPUT_GRADIENT: of_states.float()} | {
        f"the gradient of {name!r}": _sample(gradient)
        for name, gradient in zip(weights, of_weights, strict=True)
    }


def _sample(gradient: Tensor) -> Tensor:
    """Subsample a gradient, scaled to about the norm of the whole."""
    stride = gradient.numel() // _SAMPLE | 1
    return gradient.flatten()[::stride].float() * stride**0.5


def _probe_batches(model: Any) -> Iterator[dict[str, Any]]:
    length = min(_TOKENS, (hub.context_length(model.config, "decoder") or _TOKENS) - 2)
    row = list(islice(cycle(probe_ids(model, 9)[:9]), length))
    for rows in ([row], [row[: 3 + length // 4], row[1 : 2 + length // 8]]):
        ids, mask = pad(rows, model.device)
        inputs: dict[str, Any] = {"input_ids": ids, "attention_mask": mask.clone()}
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = ids
        yield inputs | {"use_cache": False} if model.can_generate() else inputs


def _kind(block: nn.Module) -> tuple[Any, ...]:
    """Return a key that equal blocks share. The last is probed, as it trains if any does."""
    windows = [getattr(module, "sliding_window", None) for module in block.modules()]
    return *map(type, block.modules()), *(weight.shape for weight in block.parameters()), *windows


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield a block's layers that have weights, such as attention and the MLP."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from _layers(child)
        elif list(child.parameters()):
            yield child


def _is_states(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1
