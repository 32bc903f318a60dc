# onetrunk train examples/own_method.yaml
model: {name: distilbert/distilgpt2, lora: {rank: 8}}
data: {train: prompts.csv, eval: prompts.csv}
method: {name: own_method.py:RWRConfig, rollouts: 32, sharpness: 5}
generation: {max_new_tokens: 16}
rewards:
  - {function: own_reward.py:NearLength, args: {words: 8}}
run: {steps: 20}
