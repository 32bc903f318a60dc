"""Natural language policy optimisation: PPO over the tokens that a lagging policy finds likely.

The mask is one more restriction on sampling. The allowed sets travel with the rollouts and the
update renormalises over them, so the targets and the loss are PPO's own.
"""

from typing import Literal

from onetrunk.methods.ppo import ProximalConfig
from onetrunk.sampling.config import MaskConfig


class NLPOConfig(ProximalConfig):
    name: Literal["nlpo"]
    mask: MaskConfig = MaskConfig()
    """Which tokens the lagging copy of the policy allows. See [NLPO](methods.md#nlpo)."""

    @property
    def token_mask(self) -> MaskConfig:
        return self.mask
