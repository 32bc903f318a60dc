# The graph of `randomwalks`, by ILQL from 4,000 random walks and their rewards. No download.
model:
  name: data/walker
  random_init: true
  precision: fp32
data:
  train: data/walks.csv
  eval: data/walk_starts.csv
method:
  name: ilql
  batch_size: 100
  expectile: 0.9
generation:
  max_new_tokens: 10
  stop_ids: [0]  # the goal, which is therefore left out of the completions that are shown
rewards:
  - function: onetrunk.recipes.walks:optimality
evaluation:
  generation: {temperature: 0, guidance: 4}
optimizer:
  lr: 4.0e-3
  value_head_lr_scale: 1
memory: {micro_batch_tokens: 8192, head_tokens: 8192}  # a model this small is best not split
run:
  steps: 400
