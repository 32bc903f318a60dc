# Steer distilgpt2 toward positive film reviews with PPO (a few minutes on a CPU).
model:
  name: distilbert/distilgpt2
  top_layers: 2
data:
  # Model-written openings of reviews of films that do not exist.
  train: data/review_openings.jsonl
  eval: data/review_openings_held_out.jsonl
method:
  name: ppo
  rollouts: 64
  batch_size: 16
  update_epochs: 1
  kl: {coef: 0.03}
generation:
  max_new_tokens: 20
rewards:
  - name: positive
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
optimizer:
  lr: 2.0e-4
run:
  steps: 30
