"""An environment of GEM (`pip install gem-llm`), with the text that it keeps in `info`."""

import gem


class GemGame:
    def __init__(self, env_id, **options):
        self.env = gem.make(env_id, **options)

    def reset(self, seed=None):
        observation, info = self.env.reset(seed=seed)
        return add_suffix(observation, info), info

    def step(self, text):
        observation, reward, terminated, truncated, info = self.env.step(text)
        if not (terminated or truncated):
            observation = add_suffix(observation, info)
        return observation, reward, terminated, truncated, info


def add_suffix(observation, info):
    """Append what GEM keeps apart, such as the board and the request for the next move."""
    return f"{observation.rstrip()}\n{info.get('suffix', '')}".rstrip()
