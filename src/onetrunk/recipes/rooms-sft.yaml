# Use a tool, stage 1 of 2: learn the form of a call from chats that mostly guess instead.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: {rank: 8}
data:
  train: {function: onetrunk.recipes.rooms:demonstrations}
  held_out: 0
  chat_template: chatml-tools  # the model's own ignores tools
method:
  name: sft
  batch_size: 4
optimizer:
  lr: 2.0e-3
run:
  dir: runs/rooms-sft
  epochs: 1
