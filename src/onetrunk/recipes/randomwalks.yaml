# Check an installation: PPO teaches a tiny new model the shortest paths of a graph. No download.
model:
  name: data/walker
  random_init: true
  precision: fp32
data:
  train: data/walks.csv  # PPO reads only the start of each walk
  eval: data/walk_starts.csv
method:
  name: ppo
  rollouts: 512
  batch_size: 128
  gae_lambda: 0.8
  entropy_coef: 0.12
  unfinished_penalty: 0.3  # or it is content to walk in circles
  kl: {coef: 0.0}
generation:
  max_new_tokens: 10
  stop_ids: [0]  # the goal, which is therefore left out of the completions that are shown
rewards:
  - function: onetrunk.recipes.walks:optimality
  # Without this hint, a new model would hardly ever arrive.
  - {function: onetrunk.recipes.walks:jumps, weight: -1.0}
evaluation:
  generation: {temperature: 0}
optimizer:
  lr: 5.0e-3
  value_head_lr_scale: 1
  weight_decay: 0.5
  schedule: linear
memory: {micro_batch_tokens: 8192, head_tokens: 8192}  # a model this small is best not split
run:
  steps: 100
