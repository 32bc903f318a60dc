# Play a game of two turns with GRPO, in which the answer depends on a reply (minutes on a CPU).
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data:
  system: Answer in one word.
environment:
  factory: onetrunk.recipes.password:Game
  max_turns: 2
  max_tokens: 72
method:
  name: grpo
  rollouts: 32
  samples_per_prompt: 8
  batch_size: 8
  kl: {coef: 0.0}
generation:
  max_new_tokens: 4
  temperature: 0.7
evaluation:
  generation: {temperature: 0}
  max_rows: 40
optimizer:
  lr: 1.0e-3
run:
  steps: 6
