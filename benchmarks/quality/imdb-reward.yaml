# Prefer the positive end of a review to the negative one.
model: {name: sentence-transformers/all-MiniLM-L6-v2}
data: {max_completion_tokens: 192}
method: {name: reward, zero_point_pairs: 64}
evaluation: {before_training: false}
optimizer: {lr: 5.0e-5}
run: {steps: 30}
