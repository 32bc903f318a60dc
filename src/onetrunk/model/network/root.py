"""The module that an engine wraps, through which every pass runs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from torch import nn

Result = TypeVar("Result", covariant=True)


class Pass(Protocol[Result]):
    def run(self, network: Any) -> Result: ...


class Root(nn.Module, ABC):
    model: Any  # the transformers model that is trained

    def forward(self, work: Pass[Result]) -> Result:
        """The only way in: sharding engines gather weights around the root's forward pass."""
        if self.model.training:  # some families read their dropout rate from the config
            self.eval()
        return work.run(self)

    @abstractmethod
    def head_parameters(self) -> Iterable[nn.Parameter]:
        """Those that turn states into a value or a score, at a learning rate of their own."""
