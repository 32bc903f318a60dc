model:
  name: ../base
  tokenizer: null
  revision: null
  load_kwargs: {}
  random_init: false
  top_layers: null
  lora: null
  precision: fp32
  quantization: null
data:
  train: data/train.jsonl
  eval: data/eval.jsonl
  prepare: null
  columns: {}
  strip: []
  held_out: auto
  template: null
  max_prompt_tokens: 30
  max_completion_tokens: null
  truncate: auto
  cache: true
method:
  name: sft
  batch_size: 4
generation:
  max_new_tokens: 48
  min_new_tokens: 0
  temperature: 1.0
  top_k: null
  top_p: null
  stop: []
  stop_ids: []
  beams: 1
  length_penalty: 1.0
rewards: []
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
  checkpointing: auto
  keep_gathered: auto
  offload: auto
speed:
  cuda_graphs: true
  compile: false
distributed:
  processes: 1
  engine: auto
  zero_stage: auto
  deepspeed_config: null
  timeout: 600
run:
  dir: chats
  steps: 6
  epochs: null
  seed: 0
  eval_every: 3
  save_every: 3
  keep_checkpoints: 2
  max_non_finite_steps: 5
trackers: []
callbacks: []
