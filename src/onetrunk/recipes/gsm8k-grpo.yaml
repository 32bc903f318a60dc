# Solve arithmetic word problems with GRPO, rewarded when the last number is the right answer.
model:
  name: Qwen/Qwen2.5-1.5B
data:
  train: {name: openai/gsm8k, config: main}
  # The hub's `answer` is a worked solution that ends with the number.
  columns: {prompt: [question, prompt], references: [answer, references]}
  # Without an example, a small model guesses a number at once, and no sample earns a reward.
  template: |-
    Question: Sam has 3 bags of 4 figs, and eats 2. How many are left?
    Answer: 3 * 4 = 12, and 12 - 2 = 10.
    Question: {prompt}
    Answer:
  max_prompt_tokens: 320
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
