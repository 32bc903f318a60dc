# The same from a ROUGE reward alone.
model: {name: google-t5/t5-small, top_layers: 6}
data: {template: "summarize: {prompt}", max_prompt_tokens: 320}
method:
  name: ppo
  rollouts: 32
  update_epochs: 1
  gae_lambda: 1.0
  value_coef: 0.1
  kl: {coef: 0.001}
generation: {max_new_tokens: 64, temperature: 0.7}
rewards: [rougeL]
evaluation: {generation: {temperature: 0}, max_rows: 16}
optimizer: {lr: 2.0e-4}
run: {steps: 30}
