"""Upper bounds on the batches that a plan cuts texts into, without knowing each text's length."""

from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

from onetrunk.core.types import Extent
from onetrunk.engine.memory.job import Plan, Sampling, Texts
from onetrunk.engine.splitting import PROMPT_COPY


class Decoded(NamedTuple):
    """A batch that is decoded together."""

    rows: float  # counted in sequences of the greatest length
    most_rows: float  # where the prompts are short
    each: Extent  # a row's part of the cache


@dataclass(frozen=True)
class Split:
    plan: Plan
    processes: int

    def own_rows(self, num_rows: int) -> int:
        return ceil(num_rows / self.processes)

    def shares_prompts(self, texts: Texts) -> bool:
        return self.plan.share_prompts and texts.samples > 1

    def rows(self, texts: Texts, budget: int) -> float:
        """Return the most rows in one piece, counted in sequences of the greatest length."""
        _, extent, group, _ = texts
        fitting = min(budget / (extent.longest * group), budget // (extent.shortest * group))
        return min(max(fitting, 1) * group, self.own_rows(texts.rows))

    def decoded(self, sampling: Sampling, sharers: int) -> Decoded:
        texts, budget = sampling.texts, self.plan.sampling_tokens
        response = texts.extent.response
        prompts = Extent(*(ceil(length / sharers) for length in sampling.prompts))
        each = prompts.continued(response, response)
        # However few rows share it, one prompt is whole.
        most = max((budget - sampling.prompts.shortest) // response, texts.group)
        longest = min(self.rows(texts._replace(extent=each), budget), most)
        shortest = min(budget // each.shortest, self.own_rows(texts.rows), most)
        return Decoded(longest, max(longest, shortest), each)

    def micro_batch_rows(self, texts: Texts) -> float:
        """Return the most rows in a micro-batch, as `rows` does, counting shared prompts too."""
        tokens = self.plan.micro_batch_tokens
        if not self.shares_prompts(texts):
            return self.rows(texts, tokens)
        rows, extent, group, samples = texts._replace(rows=self.own_rows(texts.rows))
        least = min(
            extent.prompt + group * _row_tokens(texts), group * extent.longest * (1 + PROMPT_COPY)
        )
        most = ceil(rows / samples) * extent.prompt + rows * _row_tokens(texts)
        return min(max(tokens, least), most) / extent.longest

    def positions(self, texts: Texts) -> int:
        """Return the most response tokens in a micro-batch."""
        tokens = self.plan.micro_batch_tokens
        rows = max(tokens // texts.extent.shortest, texts.group)
        if self.shares_prompts(texts):
            rows = max(rows, (tokens - texts.extent.prompt) // ceil(_row_tokens(texts)))
        return min(rows, self.own_rows(texts.rows)) * texts.extent.response

    def round_prompt_tokens(self, texts: Texts) -> int:
        if not self.shares_prompts(texts):
            return 0
        extent, tokens = texts.extent, self.plan.micro_batch_tokens
        # Only whole prompts fit in their share of a round, which is largest with one piece each.
        share = max(1 / (1 + texts.group * _row_tokens(texts) / max(extent.prompt, 1)), 1 / 2)
        fitting = int(tokens * share) // max(extent.shortest - extent.response, 1)
        count = min(ceil(self.own_rows(texts.rows) / texts.samples), max(fitting, 1))
        return min(max(tokens * 3 // 4, extent.prompt), count * extent.prompt)


def is_padded(texts: Texts, rows: float) -> bool:
    return rows > 1 and texts.extent.shortest < texts.extent.longest


def _row_tokens(texts: Texts) -> float:
    """Return the tokens that a row takes beside its shared prompt."""
    return texts.extent.response + PROMPT_COPY * texts.extent.prompt
