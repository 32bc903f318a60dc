# Steer distilgpt2 toward positive film reviews with PPO (a few minutes on a CPU).
model:
  name: distilbert/distilgpt2
  top_layers: 3
  lora: {rank: 8}
data:
  # Model-written openings of reviews of films that do not exist.
  train: data/review_openings.jsonl
  eval: data/review_openings_held_out.jsonl
method:
  name: ppo
  rollouts: 64
  batch_size: 16
  update_epochs: 1
  gae_lambda: 1.0  # the run is too short for the critic to be worth bootstrapping from
  value_coef: 0.1
  kl: {coef: 0.017}
generation:
  max_new_tokens: 16
rewards:
  - name: positive
    model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
optimizer:
  lr: 2.0e-3
  value_head_lr_scale: 3
  schedule: linear
run:
  steps: 28
