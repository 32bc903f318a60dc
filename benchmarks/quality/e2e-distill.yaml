model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
data: {template: "Describe this restaurant: {prompt}", chat: true}
method:
  name: distill
  teacher: HuggingFaceTB/SmolLM2-360M-Instruct
  rollouts: 16
  samples_per_prompt: 4
  batch_size: 8
generation: {max_new_tokens: 32}
evaluation: {max_rows: 32}
run: {steps: 15}
