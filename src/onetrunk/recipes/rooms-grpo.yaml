# Use a tool, stage 2 of 2: GRPO teaches the model to look a room up (minutes on a CPU).
model:
  name: runs/rooms-sft
  lora: {rank: 8}  # the first stage's adapter goes on training
data:
  train: {function: onetrunk.recipes.rooms:questions}
  eval: {function: onetrunk.recipes.rooms:questions}
environment:
  tools: [onetrunk.recipes.rooms:find_room]
  max_turns: 2
  max_tokens: 192
method:
  name: grpo
  rollouts: 16
  samples_per_prompt: 8
  batch_size: 8
  kl: {coef: 0.0}
generation:
  max_new_tokens: 36
rewards:
  - {metric: numeric_match, name: success}
evaluation:
  generation: {temperature: 0}
optimizer:
  lr: 3.0e-4
run:
  steps: 10  # the first call that succeeds may take 5 of them
