model: {name: google/flan-t5-small, top_layers: 8}
data: {template: "summarize: {prompt}", max_prompt_tokens: 256}
method: {name: sft}
evaluation: {metrics: [rougeL], generation: {temperature: 0}, max_rows: 64}
run: {dir: runs/defacto-sft}
