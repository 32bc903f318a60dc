"""The jobs that are timed. One step is: sample, score, reference pass, all updates.

For DPO it is one pass over the pairs.
"""

import json
import random
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

_WORDS = ["the", "a", "film", "river", "old", "said", "of", "and", "town", "was", "in", "night"]


@dataclass(frozen=True)
class Workload:
    rollouts: int  # or pairs
    prompt_tokens: int
    new_tokens: int
    batch_size: int
    update_epochs: int = 2
    samples_per_prompt: int = 1
    model: str = "distilbert/distilgpt2"
    top_layers: int | None = None
    lora_rank: int | None = None
    precision: str = "fp32"
    quantization: str | None = None
    critic: str = "shared"
    method: str = "ppo"
    limit: str = "auto"  # onetrunk's memory.limit
    articles: str | None = None  # real prompts and free response lengths; otherwise both are forced
    peer: str | None = None  # the workload whose TRL run it is compared with
    compact: bool = False  # TRL's head skips the prompt, which it otherwise does only on a GPU
    lean: bool = False  # TRL's PPO runs with checkpointing, and one sequence a pass

    @property
    def has_pairs(self) -> bool:
        return self.method in ("dpo", "ilql")

    def prompts(self, data: Path | None) -> list[Any]:
        """One step's worth, so that every step of both sides sees the same ones. Or pairs."""
        count = self.rollouts // self.samples_per_prompt
        if self.articles is None:
            choose = random.Random(0).choices
            prompts = [" ".join(choose(_WORDS, k=self.prompt_tokens)) for _ in range(count)]
            # EOS follows each side.
            sides = {side: f" {side}" * (self.new_tokens - 1) for side in ("chosen", "rejected")}
            return [{"prompt": p, **sides} for p in prompts] if self.has_pairs else prompts
        assert data is not None
        with (data / self.articles).open(encoding="utf-8") as lines:
            rows = [json.loads(line) for line in islice(lines, count)]
        return rows if self.has_pairs else [row["prompt"] for row in rows]


_SHORT = Workload(rollouts=32, prompt_tokens=16, new_tokens=32, batch_size=8, peer="short")
_LONG = Workload(rollouts=8, prompt_tokens=512, new_tokens=48, batch_size=4, peer="long")

_SEQ2SEQ = replace(_LONG, model="google-t5/t5-small", peer=None)
_GROUP = replace(
    _LONG, method="grpo", rollouts=16, samples_per_prompt=8, batch_size=16, update_epochs=1
)
_PAIRS = replace(
    _GROUP,
    method="dpo",
    rollouts=32,
    samples_per_prompt=1,
    batch_size=8,
    articles="defacto_preferences/train.jsonl",
)

# A row's `limit` belongs here and not above, where other rows would inherit it.
WORKLOADS = {
    "short": replace(_SHORT, limit="auto"),
    "short-critic": replace(_SHORT, critic="separate"),
    "long": replace(_LONG, limit="2.3GiB"),
    "long-critic": replace(_LONG, critic="separate"),
    "long-top2": replace(_LONG, top_layers=2, peer=None),
    "ragged": replace(
        _LONG, rollouts=16, batch_size=8, articles="defacto_summaries/train.jsonl", peer="ragged"
    ),
    "seq2seq": replace(_SEQ2SEQ, limit="1.9GiB"),
    "seq2seq-nlpo": replace(_SEQ2SEQ, method="nlpo"),
    "group": replace(_GROUP, peer="group"),
    "group-compact": replace(_GROUP, peer="group-compact", compact=True),
    "pairs": replace(_PAIRS, peer="pairs"),
    "pairs-compact": replace(_PAIRS, peer="pairs-compact", compact=True),
}
