# TL;DR summarization, stage 3 of 3: PPO against the reward model.
model:
  name: runs/tldr-sft
data:
  train: CarperAI/openai_summarize_tldr
  columns: {completion: [label, completion]}
  strip: ["TL;DR:"]
  template: "{prompt}\nTL;DR: {completion}"
  max_prompt_tokens: 512
method:
  name: ppo
  rollouts: 128
  batch_size: 32
  critic_from: runs/tldr-reward
  value_coef: 0.1
  unfinished_penalty: 1.0
  kl: {coef: 0.05}
generation:
  max_new_tokens: 64
  temperature: 0.7
rewards:
  - {model: runs/tldr-reward, name: preference, subtract_reference: true}
evaluation:
  metrics: [rougeL]
  max_rows: 500
optimizer:
  lr: 5.0e-6
  schedule: linear
run:
  dir: runs/tldr-ppo
  steps: 500
  eval_every: 50
