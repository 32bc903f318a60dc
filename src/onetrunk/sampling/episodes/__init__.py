"""Episodes: several turns of the policy, with tools or an environment that answer between them."""
