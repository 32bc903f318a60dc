"""The base classes of method configs, and the interface of offline methods."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, PositiveInt
from torch import Tensor

from onetrunk.core.config_base import Section
from onetrunk.core.types import Example, Row, Terms
from onetrunk.core.user_code import is_reference

Fraction = Annotated[float, Field(ge=0, le=1)]

# Tensors with a row for each rollout or piece. The loop hands the loss those of one micro-batch.
Targets = Mapping[str, Tensor]

# Without the heads that they tune, these get only a warning, so that one file suits every method.
GUIDANCE_KEYS = ("generation.guidance", "evaluation.generation.guidance")
ONLINE_KEYS = ("sampler", "environment", "memory.cache_frozen")
HEAD_KEYS = ("optimizer.value_head_lr_scale",)

_TIE_NATS = 1e-5


class MethodConfig(Section):
    # Keys of other sections that mean nothing to the method, and are therefore refused.
    unused_keys: ClassVar[tuple[str, ...]] = ()
    default_lr: ClassVar[dict[str, float]]  # by the way of training
    default_schedule: ClassVar[str]

    name: str
    """The method. One [of your own](python.md#a-method-of-your-own) is `file.py:Class`."""

    @property
    def label(self) -> str:
        """The name without a path: that of `file.py:MyConfig` is `my`."""
        name = self.name.rpartition(":")[2]
        return (name.removesuffix("Config") or name).lower()

    @property
    def is_bundled(self) -> bool:
        """Whether the loss is known. A user's subclass may read anything, and add any term."""
        return not is_reference(self.name)

    @classmethod
    def takes(cls, key: str) -> bool:
        return not any(f"{key}.".startswith(f"{unused}.") for unused in cls.unused_keys)

    def refuse_keys(self, keys: Iterable[str], setting: str) -> None:
        """Refuse those of its own keys that are set although they mean nothing under `setting`."""
        for key in keys:
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} has no effect with {setting}")


class OfflineConfig(MethodConfig):
    default_schedule = "linear"

    batch_size: PositiveInt = 16
    """Rows, or pairs, in an optimizer step."""

    @property
    def needs_reference(self) -> bool:
        return False

    @abstractmethod
    def build(self, rows: Sequence[Row]) -> "OfflineMethod":
        """Build the method for the rows that it will learn from."""


class OfflineMethod(ABC):
    """A loss on given examples: by default, a mean over the response tokens of single texts."""

    def pieces(self, batch: Sequence[Example]) -> Sequence[Example]:
        """Split the batch into the smallest groups of texts that must share a micro-batch."""
        return [[text] for example in batch for text in example]

    def divisor(self, batch: Sequence[Example]) -> int:
        """Return the number by which an optimizer batch's summed loss is divided."""
        return sum(text.labels for example in batch for text in example)

    def targets(self, model: Any, batch: Sequence[Example], rows: Sequence[Row]) -> Targets:
        """Compute the loss's targets, once for each batch and without gradients."""
        return {}

    @abstractmethod
    def terms(self, model: Any, pieces: Sequence[Example], targets: Targets) -> Terms: ...


class PairwiseMethod(OfflineMethod):
    """A loss that is a mean over pairs, each a chosen text and then a rejected one."""

    def pieces(self, batch: Sequence[Example]) -> Sequence[Example]:
        return batch

    def divisor(self, batch: Sequence[Example]) -> int:
        return len(batch)


def won(margins: Tensor) -> Tensor:
    """Return 1 for a positive margin, a half for a tie and 0 otherwise."""
    return (margins.sign() + 1) / 2


def won_in_nats(leads: Tensor) -> Tensor:
    """As `won`, but a model that equals its reference ties, however its batches round."""
    return won(leads.where(leads.abs() > _TIE_NATS, 0))
