"""Tiny models built from configs, and a tokenizer with a token for each character."""

import string
from copy import deepcopy
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
)

SPECIAL = ["<pad>", "</s>", "<s>", "<unk>", "<user>", "<assistant>"]
PAD, EOS, BOS = 0, 1, 2
TOKENS = [*SPECIAL, *string.ascii_lowercase, *" .,:;?\nTLDR"]
VOCABULARY = len(TOKENS)

CHAT_TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)

# Weights are large enough for a wrong position or mask to show in the logits.
_GPT = {"n_embd": 32, "n_layer": 3, "n_head": 4, "n_positions": 96, "initializer_range": 0.15}
_DECODER = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
    "initializer_range": 0.15,
}
_MLP = {**_DECODER, "intermediate_size": 64}
_GROUPED = {**_MLP, "num_key_value_heads": 2}
_T5 = {
    "d_model": 32,
    "d_kv": 8,
    "d_ff": 64,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "num_heads": 4,
    "decoder_start_token_id": PAD,
}
_BART = {
    "d_model": 32,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 64,
    "max_position_embeddings": 96,
    "init_std": 0.15,
    "decoder_start_token_id": EOS,
    "forced_eos_token_id": None,
}

FAMILIES = {
    "gpt2": _GPT,
    "gptj": {**_GPT, "rotary_dim": 4},
    "gpt_neo": {
        **_DECODER,
        "attention_types": [[["local", "global", "local"], 1]],
        "window_size": 4,
    },
    "gpt_neox": _MLP,
    "llama": {**_GROUPED, "tie_word_embeddings": False},
    "qwen2": {**_GROUPED, "use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "gemma2": {
        **_GROUPED,
        "head_dim": 8,
        "sliding_window": 4,
        "query_pre_attn_scalar": 8,
        "final_logit_softcapping": 1.5,
        "attn_logit_softcapping": 1.0,
    },
    "t5": _T5,
    "bart": _BART,
}

# The source has no word about any of these.
OTHER_FAMILIES = {
    "opt": {**_DECODER, "ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.15},
    "bloom": _DECODER,
    "falcon": {**_DECODER, "hidden_dropout": 0.1},
    "phi": _MLP,
    "mistral": {**_GROUPED, "sliding_window": 4},
    "mixtral": {**_GROUPED, "num_local_experts": 3},
    "qwen3": {**_GROUPED, "head_dim": 8},
    "gemma3_text": {**_GROUPED, "head_dim": 8, "sliding_window": 4},
    "cohere": {**_GROUPED, "logit_scale": 0.5},
    "granite": {**_GROUPED, "logits_scaling": 2.0},
    "olmo2": _GROUPED,
    "gpt_bigcode": _GPT,
    "mt5": _T5,
    "pegasus": _BART,
}

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_experts": 4}
_WINDOWS = ["sliding_attention", "full_attention"]
_GEMMA4 = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "layer_types": 2 * _WINDOWS,
    "num_kv_shared_layers": 2,
    "head_dim": 8,
    "global_head_dim": 16,
    "sliding_window": 4,
    "hidden_size_per_layer_input": 8,
    "vocab_size_per_layer_input": VOCABULARY,
}

# Experts, recurrent layers, attention sinks, and blocks that read another's keys.
RECENT_FAMILIES = {
    "qwen3_moe": {**_GROUPED, **_EXPERTS, "head_dim": 8},
    "qwen3_5_text": {
        **_GROUPED,
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
    "gemma4_text": _GEMMA4,
    "gemma4": {"text_config": {**_GEMMA4, "vocab_size": VOCABULARY}},
    "gpt_oss": {
        **_GROUPED,
        "head_dim": 8,
        "sliding_window": 4,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0},
    },
    "lfm2": {**_GROUPED, "layer_types": ["conv", "full_attention", "conv"]},
}

_MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_PATCHES = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_EYES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 28,
    "patch_size": 14,
}


def _wrapping(text, **vision):
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    return {"text_config": {**text, **ids, "vocab_size": VOCABULARY}, "vision_config": vision}


WRAPPERS = {
    "qwen3_5": _wrapping(
        RECENT_FAMILIES["qwen3_5_text"]
        | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5}},
        **_PATCHES,
        out_hidden_size=32,
    ),
    "qwen3_vl": _wrapping(
        {**_GROUPED, "head_dim": 8, "rope_parameters": _MROPE},
        **_PATCHES,
        out_hidden_size=32,
        deepstack_visual_indexes=[0],
    ),
    "gemma3": _wrapping(OTHER_FAMILIES["gemma3_text"], **_EYES) | {"mm_tokens_per_image": 4},
    "gemma4_vision": _wrapping(_GEMMA4, **_EYES, num_key_value_heads=2, head_dim=8),
    "mistral3": _wrapping(
        {**_GROUPED, "model_type": "mistral"}, **_EYES, model_type="pixtral", head_dim=8
    ),
    "llava": _wrapping(
        {**_GROUPED, "model_type": "llama"}, **_EYES, model_type="clip_vision_model"
    ),
}

# Shared experts or dense layers beside a mixture, and Mamba layers beside attention.
MIXED_FAMILIES = {
    "qwen2_moe": {**_GROUPED, **_EXPERTS, "shared_expert_intermediate_size": 16},
    "deepseek_v3": {
        **_MLP,
        **_LATENT,
        "num_key_value_heads": 4,
        "v_head_dim": 8,
        "first_k_dense_replace": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
    },
    "falcon_h1": {**_GROUPED, **_MAMBA, "head_dim": 8, "mamba_d_ssm": 64},
    "bamba": {**_GROUPED, **_MAMBA, "attn_layer_indices": [1]},
    "jamba": {
        **_GROUPED,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "num_experts": 4,
        "use_mamba_kernels": False,
    },
    "nemotron_h": {
        **_GROUPED,
        "head_dim": 8,
        "layers_block_type": ["mamba", "attention", "moe"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 1,
        "chunk_size": 8,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
}

ENCODERS = {"bert": _MLP, "roberta": _MLP, "distilbert": {**_DECODER, "hidden_dim": 64}}

WAYS = {"full": {}, "top_layers": {"top_layers": 1}, "lora": {"lora": {"rank": 4}}}

PROMPTS = [
    "a",
    "the cat sat on the mat and looked at the door",
    "why is it so?",
    "one, two, three, four, five.",
    "so long",
    "it was a dark night",
]
_REPLIES = [" a very long reply that goes on", " no", " it is", " six", " so so", " and a cold one"]
DEMONSTRATIONS = [{"prompt": p, "completion": c} for p, c in zip(PROMPTS, _REPLIES, strict=True)]
PAIRS = [
    {"prompt": prompt, "chosen": chosen, "rejected": rejected}
    for prompt, chosen, rejected in zip(PROMPTS, _REPLIES, reversed(_REPLIES), strict=True)
]
REWARDED = [
    {"prompt": pair["prompt"], "completion": pair[side], "reward": len(pair[side]) % 5}
    for pair in PAIRS[1:5]
    for side in ("chosen", "rejected")
]
LABELLED = [row | {"label": at % 3 > 0} for at, row in enumerate(DEMONSTRATIONS)]
ROWS = {"sft": DEMONSTRATIONS, "reward": PAIRS, "dpo": PAIRS, "kto": LABELLED, "ilql": REWARDED}


def tokenizer(wrap="<s> $A", tokens=TOKENS, **options):
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(
        single=wrap, special_tokens=[("<s>", BOS), ("</s>", EOS)]
    )
    defaults = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "unk_token": "<unk>"}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        extra_special_tokens=SPECIAL[4:],
        **{**defaults, **options},
    )


def chat_tokenizer(wrap="<s> $A", **options):
    return tokenizer(wrap, **{"chat_template": CHAT_TEMPLATE, **options})


def config(family, **changes):
    ids = {"pad_token_id": PAD, "eos_token_id": EOS, "bos_token_id": BOS}
    if family in WRAPPERS:
        return AutoConfig.for_model(
            family.removesuffix("_vision"), **deepcopy(WRAPPERS[family]) | changes
        )
    sizes = {**FAMILIES, **OTHER_FAMILIES, **RECENT_FAMILIES, **MIXED_FAMILIES, **ENCODERS}[family]
    return AutoConfig.for_model(family, **{"vocab_size": VOCABULARY, **ids, **sizes, **changes})


def auto_class(model_config):
    if model_config.model_type in ENCODERS:
        return AutoModelForMaskedLM
    if getattr(model_config, "vision_config", None):
        return AutoModelForImageTextToText
    return AutoModelForSeq2SeqLM if model_config.is_encoder_decoder else AutoModelForCausalLM


def model(family, **changes):
    torch.manual_seed(0)
    model_config = config(family, **changes)
    built = auto_class(model_config).from_config(model_config).eval()
    if hasattr(built, "final_logits_bias"):
        built.final_logits_bias.normal_()
    return built


def ids_of(text):
    return [TOKENS.index(character) for character in text]


def teacher_for(student, **changes):
    """Saves a model of the student's kind with other weights and its tokenizer, and names it."""
    folder = Path(f"{student}-teacher{''.join(map(str, changes.values()))}")
    if not folder.exists():
        config = AutoConfig.from_pretrained(student, **changes)
        with torch.random.fork_rng():
            torch.manual_seed(7)
            auto_class(config).from_config(config).save_pretrained(folder)
        AutoTokenizer.from_pretrained(student).save_pretrained(folder)
    return str(folder)
