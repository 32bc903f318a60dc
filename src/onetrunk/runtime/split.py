"""The largest pieces that a plan can cut some texts into, without knowing each text's length."""

from dataclasses import dataclass
from math import ceil

from onetrunk.ops.rounds import PROMPT_COPY
from onetrunk.runtime.job import Plan, Texts


@dataclass(frozen=True)
class Split:
    plan: Plan
    processes: int

    def own_rows(self, rows: int) -> int:
        return ceil(rows / self.processes)

    def shares_prompts(self, texts: Texts) -> bool:
        return self.plan.share_prompts and texts.samples > 1

    def rows(self, texts: Texts, budget: int) -> float:
        """In one piece, counted in sequences of the greatest length."""
        _, extent, group, _ = texts
        fitting = min(budget / (extent.longest * group), budget // (extent.shortest * group))
        return min(max(fitting, 1) * group, self.own_rows(texts.rows))

    def micro_batch_rows(self, texts: Texts) -> float:
        """As `rows`, with any prompts that are kept for them."""
        tokens = self.plan.micro_batch_tokens
        if not self.shares_prompts(texts):
            return self.rows(texts, tokens)
        rows, extent, group, samples = texts._replace(rows=self.own_rows(texts.rows))
        least = min(
            extent.prompt + group * _shared_row(texts), group * extent.longest * (1 + PROMPT_COPY)
        )
        most = ceil(rows / samples) * extent.prompt + rows * _shared_row(texts)
        return min(max(tokens, least), most) / extent.longest

    def positions(self, texts: Texts) -> int:
        """The most response tokens in a micro-batch."""
        tokens = self.plan.micro_batch_tokens
        rows = max(tokens // texts.extent.shortest, texts.group)
        if self.shares_prompts(texts):
            rows = max(rows, (tokens - texts.extent.prompt) // ceil(_shared_row(texts)))
        return min(rows, self.own_rows(texts.rows)) * texts.extent.response

    def round_prompt_tokens(self, texts: Texts) -> int:
        if not self.shares_prompts(texts):
            return 0
        prompt, count = texts.extent.prompt, ceil(self.own_rows(texts.rows) / texts.samples)
        return min(max(self.plan.micro_batch_tokens * 3 // 4, prompt), count * prompt)


def is_padded(texts: Texts, rows: float) -> bool:
    return rows > 1 and texts.extent.shortest < texts.extent.longest


def _shared_row(texts: Texts) -> float:
    """In tokens, beside its prompt."""
    return texts.extent.response + PROMPT_COPY * texts.extent.prompt
