# Summarize CNN/DailyMail articles with T5, by PPO on a ROUGE reward.
model:
  name: google-t5/t5-base
data:
  train: {name: abisee/cnn_dailymail, config: 3.0.0}
  columns: {prompt: [article, prompt], completion: [highlights, completion]}
  template: "summarize: {prompt}"
  max_prompt_tokens: 512
method:
  name: ppo
  kl: {coef: 0.001}
generation:
  max_new_tokens: 100
  top_k: 50
rewards:
  - metric: rouge1
evaluation:
  metrics: [rouge1, rouge2, rougeL, rougeLsum]
  generation: {temperature: 0}
  max_rows: 500
optimizer:
  lr: 2.0e-5
run:
  steps: 200
  eval_every: 20
