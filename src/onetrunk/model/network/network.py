"""The module that an engine wraps: a policy, with the snapshots and the critic that it needs."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from onetrunk.model.network.language_model import LanguageModel, States
from onetrunk.model.network.q_heads import QHeads

Result = TypeVar("Result", covariant=True)


class Pass(Protocol[Result]):
    def run(self, network: Any) -> Result: ...


class Root(nn.Module, ABC):
    model: Any  # the transformers model that is trained

    def forward(self, work: Pass[Result]) -> Result:
        """Run a pass. All passes enter here, since sharding engines gather weights around it."""
        if self.model.training:  # some families read their dropout rate from the config
            self.eval()
        return work.run(self)

    @abstractmethod
    def head_parameters(self) -> Iterable[nn.Parameter]:
        """Return the value or score head's parameters, which have their own learning rate."""

    def optimized_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the optimizer moves, by name."""
        return {name: weight for name, weight in self.named_parameters() if weight.requires_grad}


class Critic(NamedTuple):
    trunk: LanguageModel | None  # None: it reads the policy's states
    head: "ValueHead"


class Network(Root):
    """Policy, reference, mask policy and critic, sharing every frozen weight."""

    def __init__(
        self,
        policy: LanguageModel,
        reference: LanguageModel | None,
        mask_policy: LanguageModel | None,
        critic: Critic | None,
        q_heads: QHeads | None = None,
        optimizes_policy: bool = True,
    ) -> None:
        super().__init__()
        self.optimizes_policy = optimizes_policy
        self.policy = policy
        self.reference = reference
        self.mask_policy = mask_policy
        self.critic = None if critic is None else critic.trunk
        self.value_head = None if critic is None else critic.head
        self.q_heads = q_heads

    @property
    def model(self) -> Any:
        return self.policy.model

    @property
    def has_shared_critic(self) -> bool:
        return self.value_head is not None and self.critic is None

    def head_parameters(self) -> Iterable[nn.Parameter]:
        head = self.value_head or self.q_heads
        return () if head is None else head.parameters()

    @property
    def policy_weights(self) -> list[nn.Parameter]:
        return [weight for weight in self.policy.parameters() if weight.requires_grad]

    def optimized_parameters(self) -> dict[str, nn.Parameter]:
        others = set(() if self.optimizes_policy else self.policy_weights)
        return {n: p for n, p in super().optimized_parameters().items() if p not in others}

    def shared_values(self, states: States) -> Tensor | None:
        """Compute values from the policy's states, or None if the critic is not a head on those."""
        if self.value_head is None or self.critic is not None:
            return None
        return self.value_head(self.policy.hidden(states))


class ValueHead(nn.Module):
    def __init__(self, norm: nn.Module, linear: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.linear = linear

    @classmethod
    def untrained(cls, width: int, device: torch.device) -> "ValueHead":
        linear = nn.Linear(width, 1, device=device)
        # From zero, an untrained critic sends no noise into the trunk or into the advantages.
        nn.init.zeros_(linear.weight)
        nn.init.zeros_(linear.bias)
        # Final states differ in scale a thousandfold between families; one learning rate needs one.
        return cls(nn.LayerNorm(width, elementwise_affine=False), linear)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(self.norm(hidden.float()))[..., 0]
