"""PPO as a trlX script, in which only the imports differ. The model learns to write vowels.

python examples/trlx_ppo.py ['{"train.epochs": 5}']
"""

import json
import sys

from onetrunk.compat import trlx
from onetrunk.compat.trlx import TRLConfig, default_ppo_config

PROMPTS = ["the film was", "i thought that", "at the end", "why is it", "so far", "we went to"]


def reward_fn(samples, prompts, outputs, tokenizer, **kwargs):
    texts = [text.removesuffix(tokenizer.eos_token) for text in outputs]
    return [sum(map(text.count, "aeiou")) / max(len(text), 6) for text in texts]


def main(hparams):
    config = default_ppo_config().evolve(
        model={"model_path": "distilbert/distilgpt2"},
        tokenizer={"tokenizer_path": "distilbert/distilgpt2"},
        train={"epochs": 25, "batch_size": 16, "seq_length": 64},
        method={"num_rollouts": 32, "ppo_epochs": 2, "gen_kwargs": {"max_new_tokens": 6}},
    )
    config = TRLConfig.update(config.to_dict(), hparams)
    return trlx.train(reward_fn=reward_fn, prompts=PROMPTS, eval_prompts=PROMPTS * 4, config=config)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]) if sys.argv[1:] else {})
