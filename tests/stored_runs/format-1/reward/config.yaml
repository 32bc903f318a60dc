model:
  name: ../base
  tokenizer: null
  revision: null
  load_kwargs: {}
  random_init: false
  top_layers: null
  lora:
    rank: 4
    alpha: null
    targets: null
  precision: fp32
  quantization: null
data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  columns: {}
  strip: []
  held_out: auto
  template: null
  max_prompt_tokens: null
  max_completion_tokens: null
  truncate: auto
  cache: true
method:
  name: reward
  batch_size: 4
  zero_point: chosen
  zero_point_pairs: 512
evaluation:
  max_rows: null
  before_training: true
  best: null
  best_is: auto
optimizer:
  name: adamw
  lr: 0.003
  value_head_lr_scale: 10.0
  betas:
  - 0.9
  - 0.95
  eps: 1.0e-08
  weight_decay: 0.0
  max_grad_norm: 1.0
  schedule: cosine
  warmup_steps: 0
memory:
  limit: auto
  host_limit: auto
  micro_batch_tokens: auto
  checkpointing: auto
  offload: auto
run:
  dir: reward
  steps: 6
  epochs: null
  seed: 0
  eval_every: 3
  save_every: 3
  keep_checkpoints: 2
  max_non_finite_steps: 5
