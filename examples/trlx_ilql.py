"""ILQL as a trlX script, in which only the imports differ. Random letters earn their vowels.

python examples/trlx_ilql.py ['{"train.total_steps": 50}']
"""

import json
import random
import string
import sys

from onetrunk.compat import trlx
from onetrunk.compat.trlx import TRLConfig, default_ilql_config

PROMPTS = ["say:", "and then:", "two letters:", "go on:"]


def vowels(text):
    return sum(map(text.count, "aeiou"))


def metric_fn(samples, prompts, outputs, **kwargs):
    return {"vowels": [vowels(text) for text in outputs]}


def main(hparams):
    config = default_ilql_config().evolve(
        model={"model_path": "distilbert/distilgpt2"},
        tokenizer={"tokenizer_path": "distilbert/distilgpt2"},
        train={"total_steps": 400, "batch_size": 32},
        scheduler={"kwargs": {"T_max": 400, "eta_min": 0}},
        method={
            "alpha": 0.5,
            "awac_scale": 0.1,  # the samples are random, so there is little to imitate
            "gen_kwargs": {"max_new_tokens": 2, "beta": 16, "top_k": 0},
        },
    )
    config = TRLConfig.update(config.to_dict(), hparams)
    draw = random.Random(0)
    words = ["".join(draw.choices(string.ascii_lowercase, k=2)) for _ in range(2000)]
    return trlx.train(
        samples=[[draw.choice(PROMPTS), word] for word in words],
        rewards=[vowels(word) for word in words],
        eval_prompts=PROMPTS * 8,
        metric_fn=metric_fn,
        config=config,
    )


if __name__ == "__main__":
    main(json.loads(sys.argv[1]) if sys.argv[1:] else {})
