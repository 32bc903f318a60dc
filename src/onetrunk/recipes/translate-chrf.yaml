# Translate English to German with T5, by GRPO on a chrF reward.
model:
  name: google-t5/t5-base
data:
  train: {name: wmt/wmt16, config: de-en, split: "train[:200000]"}
  columns: {prompt: [translation.en, prompt], completion: [translation.de, completion]}
  template: "translate English to German: {prompt}"
  max_prompt_tokens: 128
method:
  # chrF differs far more between sentences than between their translations, so compare those.
  name: grpo
  kl: {coef: 0.001}
generation:
  max_new_tokens: 128
  top_k: 10
rewards:
  - metric: chrf
  - {metric: ter, weight: 0.2}  # chrF favours recall, and alone it rewards padding
evaluation:
  metrics: [chrf, bleu, ter]
  generation: {beams: 4}
  max_rows: 500
optimizer:
  lr: 1.0e-5
run:
  steps: 200
  eval_every: 20
