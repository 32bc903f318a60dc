# Teach t5-small to sum up a paper's abstract in one sentence.
model: {name: google-t5/t5-small}
data: {template: "summarize: {prompt}", max_prompt_tokens: 320}
method: {name: sft}
generation: {max_new_tokens: 64, temperature: 0}
evaluation: {max_rows: 64}
optimizer: {lr: 5.0e-4}
run: {steps: 30}
