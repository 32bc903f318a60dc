"""Porter stems, remembered: finding them is most of the work in ROUGE and METEOR."""

from functools import lru_cache

from nltk.stem.porter import PorterStemmer


class CachedStemmer:
    def __init__(self) -> None:
        self.stem = lru_cache(maxsize=2**17)(PorterStemmer().stem)


STEMMER = CachedStemmer()
