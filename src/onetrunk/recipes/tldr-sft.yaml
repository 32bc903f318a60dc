# TL;DR summarization, stage 1 of 3: imitate the summaries that the posts' authors wrote.
model:
  name: openai-community/gpt2
data:
  train: CarperAI/openai_summarize_tldr
  columns: {completion: [label, completion]}
  strip: ["TL;DR:"]  # the template puts it back, where truncation cannot cut it off
  template: "{prompt}\nTL;DR: {completion}"
  max_prompt_tokens: 512
  max_completion_tokens: 64
method:
  name: sft
  batch_size: 32
generation:
  max_new_tokens: 64
evaluation:
  metrics: [rougeL, rouge1, rouge2]
  generation: {temperature: 0}
  max_rows: 500
run:
  dir: runs/tldr-sft
  epochs: 1
