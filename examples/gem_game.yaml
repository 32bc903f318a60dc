# onetrunk train examples/gem_game.yaml
model: {name: Qwen/Qwen2.5-0.5B-Instruct, lora: {rank: 8}}
data: {system: 'Reply with your guess alone, as in \boxed{5}.'}
environment:
  factory: gem:make
  args: {env_id: "game:GuessTheNumber-v0-easy"}
  max_turns: 4
  max_tokens: 768
method: {name: grpo, rollouts: 32, kl: {coef: 0}}
generation: {max_new_tokens: 16}
run: {steps: 50}
