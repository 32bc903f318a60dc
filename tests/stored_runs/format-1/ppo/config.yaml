model:
  name: ../base
  tokenizer: null
  revision: null
  load_kwargs: {}
  random_init: false
  top_layers: 1
  lora: null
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
  name: ppo
  rollouts: 4
  samples_per_prompt: 1
  batch_size: 2
  update_epochs: 2
  critic_from: null
  critic: shared
  kl:
    coef: 0.05
    target: 0.05
  gamma: 1.0
  gae_lambda: 0.95
  whiten_advantages: true
  ratio_clip: 0.2
  value_clip: 0.2
  value_coef: 0.5
  entropy_coef: 0.0
  score_clip: null
  score_scaling: running
  unfinished_penalty: 0.0
  update_kl_target: null
generation:
  max_new_tokens: 6
  min_new_tokens: 0
  temperature: 1.0
  top_k: null
  top_p: null
  stop: []
  stop_ids:
  - 29
  - 30
  - 31
  - 33
  beams: 1
  length_penalty: 1.0
rewards:
- name: null
  weight: 1.0
  metric: length
  column: null
  stem: null
  tokenize: null
  word_order: null
  model: null
  layer: null
  rescale: null
  n: null
evaluation:
  metrics: []
  generation: {}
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
  sampling_tokens: auto
  micro_batch_tokens: auto
  head_tokens: auto
  cache_frozen: auto
  checkpointing: auto
  offload: auto
run:
  dir: ppo
  steps: 6
  seed: 0
  eval_every: 3
  save_every: 3
  keep_checkpoints: 2
  max_non_finite_steps: 5
