# onetrunk train examples/own_reward.yaml
model: {name: distilbert/distilgpt2, lora: {rank: 8}}
data: {train: prompts.csv, eval: prompts.csv}
method: {name: ppo, rollouts: 32}
generation: {max_new_tokens: 16}
rewards:
  - function: own_reward.py:on_topic
  - {function: own_reward.py:NearLength, args: {words: 8}, weight: 0.5}
run: {steps: 20}
