"""Loading for a sharding engine: no device, and only the first process, holds the whole model.

That process prepares the model on its host exactly as it would alone. The others get its modules
without their weights, and then each block's weights at the moment when the block is sharded.
"""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import cloudpickle
import torch
from torch import Tensor, nn

from onetrunk import ranks
from onetrunk.model.weights import Held
from onetrunk.ops.precision import Numerics


class HasNetwork(Protocol):
    @property
    def network(self) -> nn.Module: ...


Built = TypeVar("Built", bound=HasNetwork)


class Arrival(Generic[Built]):
    def __init__(
        self, build: Callable[[Numerics], Built], numerics: Numerics, is_given: bool
    ) -> None:
        """A model that `is_given` as an object is in every process already."""
        self._device = numerics.device
        builds = ranks.world.is_first or is_given
        built: list[Built] = []

        def outline() -> bytes | None:
            if builds:
                with _on_all_threads():
                    built.append(build(numerics.on_host()))
            return _outline_of(built[0]) if ranks.world.is_first else None

        self._outline = ranks.each(outline)[0] or b""
        self.built = built[0] if builds else _from_outline(self._outline, {})
        self._waiting = set(self.built.network.parameters())
        for buffer in self.built.network.buffers():
            buffer.data = buffer.data.to(self._device)

    def deliver(self, weights: Iterable[nn.Parameter]) -> None:
        """Each becomes the first process's, whole and on the device."""
        for weight in weights:
            if weight in self._waiting:
                self._waiting.remove(weight)
                whole = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
                weight.data = ranks.from_first(whole.copy_(weight.data))

    def whole_copy(self, weights: Mapping[str, Held]) -> Built | None:
        """On the first process's host, as it was built, with these weights and no others."""
        whole = {}
        for name, weight in weights.items():
            gathered = weight.detach()
            if ranks.world.is_first:
                whole[name] = gathered.cpu()
        return _from_outline(self._outline, whole) if ranks.world.is_first else None


def _outline_of(built: HasNetwork) -> bytes:
    names = {weight: name for name, weight in built.network.named_parameters()}

    class Outliner(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> Any:
            if isinstance(value, nn.Parameter) and value in names:
                return names[value], value.shape, value.dtype, value.requires_grad
            return None

    Outliner(file := io.BytesIO()).dump(built)
    return file.getvalue()


def _from_outline(outline: bytes, values: Mapping[str, Tensor]) -> Any:
    weights: dict[str, nn.Parameter] = {}

    class Filler(pickle.Unpickler):
        def persistent_load(self, description: Any) -> nn.Parameter:
            name, shape, dtype, trains = description
            hollow = torch.zeros((), dtype=dtype).expand(shape)  # a shape without memory
            return weights.setdefault(name, nn.Parameter(values.get(name, hollow), trains))

    return Filler(io.BytesIO(outline)).load()


@contextmanager
def _on_all_threads() -> Iterator[None]:
    """Those of the processes that wait."""
    own = torch.get_num_threads()
    torch.set_num_threads(own * ranks.world.on_this_machine)
    try:
        yield
    finally:
        torch.set_num_threads(own)
