"""Counts the decoding passes for responses of very uneven lengths, which a GPU's time follows.

A tiny model ends a response with probability 1/40 at each token, and the cache has room for 32 of
the 256 rows. The ideal is that of 32 rows that are never idle. Exits with 1 above 1.6 times that.
"""

import sys
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks import markdown
from onetrunk import Trainer
from onetrunk.core.ops import graphs

_VOCABULARY, _PROMPT, _RESPONSE, _SLOTS, _ROWS, _MOST = 40, 8, 256, 32, 256, 1.6


def count_passes(seed: int) -> float:
    """The model's passes in one step's sampling, prompts included, over the ideal."""
    trainer, passes = Trainer(_config(seed)), []
    trainer.model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
    lengths = list(map(len, trainer.generate().completion_ids))
    return len(passes) / max(sum(lengths) / _SLOTS, *lengths)


def _config(seed: int) -> dict[str, Any]:
    words = Tokenizer(models.WordLevel({str(at): at for at in range(_VOCABULARY)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(
            "llama", vocab_size=_VOCABULARY, num_hidden_layers=1, eos_token_id=0, **sizes
        )
    )
    torch.nn.init.zeros_(model.lm_head.weight)  # every token is as likely as the stop
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    prompts = [" ".join([str(1 + at)] * _PROMPT) for at in range(_ROWS // 8)]
    return {
        "model": {"name": model, "tokenizer": tokenizer, "precision": "fp32"},
        "data": {"train": prompts, "held_out": 0},
        "method": {"name": "grpo", "rollouts": _ROWS, "batch_size": _ROWS},
        "generation": {"max_new_tokens": _RESPONSE},
        "rewards": [{"metric": "repetition"}],
        "memory": {"sampling_tokens": _SLOTS * (_PROMPT + _RESPONSE)},
        "run": {"seed": seed},
    }


def main() -> None:
    print(markdown.header(["The host looks", "Passes over the ideal", "Each seed"]))
    worst = 0.0
    for name, has_graphs in (("At every token", False), ("As under CUDA graphs", True)):
        # Python stands in for the replay, so that every pass is seen on any device.
        stand_ins = {
            "has_graphs": lambda _device, answer=has_graphs: answer,
            "run_and_record": lambda step, _device: step() or step,
        }
        with patch.multiple(graphs, **stand_ins):
            ratios = [count_passes(seed) for seed in range(3)]
        worst = max(worst, median(ratios))
        each = ", ".join(f"{ratio:.2f}" for ratio in ratios)
        print(markdown.row([name, f"{median(ratios):.2f}x", each]))
    sys.exit(worst > _MOST)


if __name__ == "__main__":
    main()
