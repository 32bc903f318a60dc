"""A reward that reads a column of the data, and one that is built once, with arguments."""


def on_topic(completions, topic):
    return [word in text.lower() for text, word in zip(completions, topic, strict=True)]


class NearLength:
    def __init__(self, words):
        self.words = words

    def __call__(self, completions):
        return [-abs(len(text.split()) - self.words) / self.words for text in completions]
