"""A curriculum: each step samples the prompts on which the model has done worst.

python examples/own_loop.py [MODEL]
"""

import sys

import onetrunk

PROMPTS = ["the film was", "i thought that", "at the end", "why is it", "so far", "we went to"]


def ends_a_sentence(completions):
    return ["." in text for text in completions]


def main(model="distilbert/distilgpt2"):
    trainer = onetrunk.Trainer(
        {
            "model": {"name": model, "lora": {"rank": 8}},
            "data": {"train": PROMPTS},
            "method": {"name": "grpo", "rollouts": 12, "samples_per_prompt": 4},
            "generation": {"max_new_tokens": 12},
            "rewards": [ends_a_sentence],
            "run": {"steps": 5},
        }
    )
    latest = dict.fromkeys(PROMPTS, -1.0)  # so that every prompt gets a turn
    while trainer.step < trainer.steps:
        hardest = sorted(PROMPTS, key=latest.get)[:3]
        rollouts = trainer.generate(hardest)
        scores = trainer.score(rollouts)
        latest.update(zip(hardest, scores.total.view(3, -1).mean(-1).tolist(), strict=True))
        print(trainer.update(rollouts, scores)["reward"], hardest)
    print("Saved", trainer.save())


if __name__ == "__main__":
    main(*sys.argv[1:])
