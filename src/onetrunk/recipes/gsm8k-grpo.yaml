# Solve arithmetic word problems with GRPO, rewarded when the last number is the right answer.
model:
  name: Qwen/Qwen2.5-1.5B
data:
  train: {name: openai/gsm8k, config: main}
  # The hub's `answer` is a worked solution that ends with the number.
  columns: {prompt: [question, prompt], references: [answer, references]}
  template: "Question: {prompt}\nWork step by step, and end with the number.\nAnswer:"
  max_prompt_tokens: 256
method:
  name: grpo
  rollouts: 256
  samples_per_prompt: 8
  batch_size: 128
  kl: {coef: 0.01}
generation:
  max_new_tokens: 320
  stop: ["\nQuestion:"]
rewards:
  - metric: numeric_match
evaluation:
  generation: {temperature: 0}
  max_rows: 500
optimizer:
  lr: 2.0e-6
run:
  steps: 150
  eval_every: 25
