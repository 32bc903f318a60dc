"""What sampling and beam search both work with."""

from typing import NamedTuple

from onetrunk.decode.config import GenerationConfig
from onetrunk.decode.restrictions import Restrictions
from onetrunk.decode.text import ResponseReader
from onetrunk.model.decoding import Decoding
from onetrunk.model.passes import NextToken, Prediction
from onetrunk.model.root import Forward


class Means(NamedTuple):
    forward: Forward
    config: GenerationConfig
    reader: ResponseReader
    restrictions: Restrictions
    batch_tokens: int  # of the rows that are decoded together
    pass_tokens: int  # of their prompts, in one pass
    sharers: int  # the most rows for which the cache holds their prompt once

    def predict(self, decoding: Decoding) -> Prediction:
        is_masked = self.restrictions.mask is not None
        return self.forward(NextToken(decoding, is_masked, self.config.guidance))
