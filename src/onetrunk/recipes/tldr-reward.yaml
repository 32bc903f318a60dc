# TL;DR summarization, stage 2 of 3: a reward model from people's comparisons.
model:
  name: runs/tldr-sft
data:
  train: CarperAI/openai_summarize_comparisons
  strip: ["TL;DR:"]  # in this set the summaries start with it
  template: "{prompt}\nTL;DR: {completion}"
  max_prompt_tokens: 512
  max_completion_tokens: 64
method:
  name: reward
  batch_size: 32
evaluation:
  max_rows: 2000
optimizer:
  lr: 1.0e-5
run:
  dir: runs/tldr-reward
  epochs: 1
