"""What sampling and beam search both work with."""

from typing import NamedTuple

from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.model.network.passes import DecodePass, Prediction
from onetrunk.model.network.root import Forward
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader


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
        return self.forward(DecodePass(decoding, is_masked, self.config.guidance))
