"""Models with random weights, and a tokenizer with a token for each made-up word."""

import random
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoModelForSequenceClassification,
    LlamaConfig,
    PreTrainedTokenizerFast,
    T5Config,
)

from onetrunk.engine import ranks

_PAD, _EOS, _FIRST_WORD = 0, 1, 3
_CPU = torch.device("cpu")


class Shape(NamedTuple):
    width: int
    inner: int
    layers: int  # T5 has half in its encoder, and so about as many weights
    head_width: int = 64
    vocabulary: int = 32000


TINY = Shape(128, 256, 2, vocabulary=512)
SHAPES = {
    "0.2B": Shape(1024, 2816, 12),
    "1B": Shape(2048, 5632, 18),
    "7B": Shape(4096, 11008, 32, head_width=128),
}


@cache
def tokenizer(shape: Shape) -> PreTrainedTokenizerFast:
    words = ["<pad>", "</s>", "<unk>", *(f"w{n}" for n in range(_FIRST_WORD, shape.vocabulary))]
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **special)


def texts(shape: Shape, count: int, least: int, most: int, seed: int = 0) -> list[str]:
    """Of so many tokens. The first is the longest, so that the size of a job is known."""
    draws, ids = random.Random(seed), range(_FIRST_WORD, shape.vocabulary)
    lengths = [most, *(draws.randint(least, most) for _ in range(count - 1))]
    return [" ".join(f"w{n}" for n in draws.choices(ids, k=length)) for length in lengths]


def stop_ids(shape: Shape, one_in: int) -> list[int]:
    """A random model would hardly ever draw EOS, and its responses would all be of one length."""
    return list(range(_FIRST_WORD, shape.vocabulary, one_in))


def built(
    family: str, shape: Shape, device: torch.device = _CPU, dtype: torch.dtype = torch.float32
) -> Any:
    """Drawn on the device, where 7B weights take a second and not minutes."""
    torch.manual_seed(0)
    with device:
        model = auto_class(family).from_config(_config(family, shape), dtype=dtype)
    if family == "t5":  # its head is its embedding, so it would only ever repeat its input
        torch.nn.init.normal_(model.decoder.final_layer_norm.weight)
    return model.eval()


def stored(family: str, shape: Shape = TINY) -> str:
    folder = Path(f"{family}-{shape.width}").absolute()

    def write() -> None:
        if not folder.exists():
            built(family, shape).save_pretrained(folder)
            tokenizer(shape).save_pretrained(folder)

    ranks.on_rank_zero(write)
    return str(folder)


def auto_class(family: str) -> Any:
    others = {"t5": AutoModelForSeq2SeqLM, "judge": AutoModelForSequenceClassification}
    return others.get(family, AutoModelForCausalLM)


def _config(family: str, shape: Shape) -> Any:
    common = {"vocab_size": shape.vocabulary, "pad_token_id": _PAD, "eos_token_id": _EOS}
    heads = shape.width // shape.head_width
    if family == "t5":
        return T5Config(
            d_model=shape.width,
            d_kv=shape.head_width,
            d_ff=shape.inner,
            num_layers=shape.layers // 2,
            num_heads=heads,
            feed_forward_proj="gated-gelu",
            decoder_start_token_id=_PAD,
            **common,
        )
    return LlamaConfig(
        hidden_size=shape.width,
        intermediate_size=shape.inner,
        num_hidden_layers=shape.layers,
        num_attention_heads=heads,
        initializer_range=shape.width**-0.5,  # logits then have a spread of 1 at every size
        bos_token_id=None,
        num_labels=1,
        **common,
    )
