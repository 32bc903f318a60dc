"""Sentences by a rule, which needs no download."""

import re

_SENTENCE_END = re.compile(r"""([.!?]["')\]\u2019\u201d]*)\s+""")


def split_sentences(text: str) -> list[str]:
    return _SENTENCE_END.sub("\\1\n", text).split("\n")
