"""The jobs that are timed. One step is: sample, score, reference pass, all updates.

For DPO it is one pass over the pairs.
"""

import json
import random
from collections.abc import Callable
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
    kl_coef: float = 0.05
    tied_prompts: int = 0  # the first so many get one reward for all their samples
    request: str | None = None  # it follows each prompt, which is then sent as a chat
    limit: str = "auto"  # onetrunk's memory.limit
    articles: str | None = None  # real prompts and free response lengths; otherwise both are forced
    peer: str | None = None  # the workload whose TRL run it is compared with
    peer_batch_size: int | None = None  # TRL's micro-batch, where a whole batch is too large
    against_vllm: bool = False  # its sampling is compared with vLLM's too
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
        if self.request:
            return [[{"role": "user", "content": row["prompt"] + self.request}] for row in rows]
        return rows if self.has_pairs else [row["prompt"] for row in rows]

    def make_reward(self, given: list[Any]) -> Callable[..., list[float]]:
        """A reward that costs nothing: the share of a response's tokens that are distinct."""

        def distinct(prompts: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
            samples, tied = zip(prompts, completion_ids, strict=True), given[: self.tied_prompts]
            return [0.0 if prompt in tied else len(set(ids)) / len(ids) for prompt, ids in samples]

        return distinct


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
_REASON = replace(
    _GROUP,
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    lora_rank=16,
    rollouts=32,
    batch_size=32,
    new_tokens=256,
    articles="gsm8k/train.jsonl",
    request=" Think step by step.",
    peer_batch_size=4,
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
    "reason": replace(_REASON, peer="reason", against_vllm=True),
    "reason-tied": replace(_REASON, peer="reason-tied", kl_coef=0, tied_prompts=2),
}
