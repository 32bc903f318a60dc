model: {name: sentence-transformers/all-MiniLM-L6-v2}
data: {template: "{prompt} [SEP] {completion}", max_prompt_tokens: 192}
method: {name: reward, zero_point_pairs: 256}
evaluation: {before_training: false}
optimizer: {lr: 5.0e-5}
run: {dir: runs/defacto-reward}
