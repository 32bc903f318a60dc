"""The policy, its reference and critic, reward models, and the passes through them."""
