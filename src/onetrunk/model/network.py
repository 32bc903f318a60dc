"""The root module, through which every pass runs."""

from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor, nn

from onetrunk.model.language_model import LanguageModel
from onetrunk.model.twin import snapshot, trainable_branch

Critic = Literal["shared", "separate"]
Result = TypeVar("Result", covariant=True)


class Pass(Protocol[Result]):
    def run(self, network: "Network") -> Result: ...


class Forward(Protocol):
    """The network, or whatever an engine has wrapped it in."""

    def __call__(self, work: Pass[Result]) -> Result: ...


class Network(nn.Module):
    """Policy, reference and critic, sharing every frozen weight."""

    def __init__(self, policy: LanguageModel, critic: Critic) -> None:
        super().__init__()
        self.policy = policy
        self.reference = snapshot(policy)
        self.critic = trainable_branch(policy) if critic == "separate" else None
        self.value_head = ValueHead(policy.anatomy.width, policy.device)

    def forward(self, work: Pass[Result]) -> Result:
        """The only way in: sharding engines gather weights around the root's forward pass."""
        if self.policy.model.training:  # some families read their dropout rate from the config
            self.eval()
        return work.run(self)


class ValueHead(nn.Module):
    def __init__(self, width: int, device: torch.device) -> None:
        super().__init__()
        # Final states differ in scale a thousandfold between families; one learning rate needs one.
        self.norm = nn.LayerNorm(width, elementwise_affine=False)
        self.linear = nn.Linear(width, 1, device=device)
        # From zero, an untrained critic sends no noise into the trunk or into the advantages.
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.linear(self.norm(hidden))[..., 0].float()
