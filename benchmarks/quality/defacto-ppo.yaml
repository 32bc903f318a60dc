model: {name: runs/defacto-sft, top_layers: 4}
data: {template: "summarize: {prompt}", max_prompt_tokens: 256}
method:
  name: ppo
  rollouts: 32
  samples_per_prompt: 2
  update_epochs: 1
  gae_lambda: 1.0
  value_coef: 0.05
  kl: {coef: 0.5}  # high, because this reward model favours short text
generation: {temperature: 0.7}
rewards:
  - {model: runs/defacto-reward, name: preference}
evaluation: {metrics: [rougeL], max_rows: 128}
optimizer: {lr: 2.0e-4, schedule: linear}
run: {dir: runs/defacto-ppo, steps: 45}
