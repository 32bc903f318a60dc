"""Packs, shared recurrent states and early gradients give what one plain row at a time does."""

import pickle
import random
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import JambaConfig, JambaForCausalLM

import plain
import tiny
from driving import count_tokens, first_update, perturb
from onetrunk import Trainer
from onetrunk.core.ops import batching
from onetrunk.core.ops.batching import Pack, packed_batches, token_batches
from onetrunk.core.ops.precision import Numerics
from onetrunk.core.types import Sequences
from onetrunk.model.fast_paths import verify
from onetrunk.model.fast_paths.verify import enable_fast_paths
from onetrunk.model.kv_cache import prefixes
from onetrunk.model.network.anatomy import examine
from onetrunk.model.patches import attention
from onetrunk.model.patches.reroute import blocks_in, checkpoint_blocks

CPU = torch.device("cpu")
UNPACKED = ["gpt_neo", "bloom"]  # their attention is their own
HYBRIDS = ["qwen3_5_text", "lfm2", "qwen3_5", "bamba", "falcon_h1", "nemotron_h"]
EVERY = {**tiny.FAMILIES, **tiny.OTHER_FAMILIES, **tiny.RECENT_FAMILIES, **tiny.WRAPPERS}
OTHERS = ("t5", "bart", "mt5", "pegasus", "jamba")  # Jamba's scan cannot start from a state
CAUSAL = [family for family in EVERY | tiny.MIXED_FAMILIES if family not in OTHERS]
QUICK = ("gpt2", "qwen2", "gemma2", "gpt_neo", "qwen3_5_text", "lfm2")


def load(family, **changes):
    model = tiny.model(family, **changes)
    if family in ("gemma2", "gpt_oss"):
        model.set_attn_implementation("eager")
    return enable_fast_paths(model, examine(model), Numerics(CPU), shares=True)


def assert_plain_gradient(model, shares, checkpointing, rows=None):
    rows = rows or [(9, 11), (9, 2), (1, 7), (14, 10), (14, 1), (3, 9)]
    draw = random.Random(0).choices
    known = {length: draw(range(6, tiny.VOCABULARY), k=length) for length, _ in rows}
    prompts = [known[length] for length, _ in rows]
    responses = [draw(range(6, tiny.VOCABULARY), k=length) for _, length in rows]
    with checkpoint_blocks(blocks_in(model) if checkpointing else ()):
        read = [model.read_prompts(list(known.values()), [])] if shares else []
        with prefixes.use_prefixes([model] * shares, read):
            found = model.logits(model.response_states(Sequences.of(prompts, responses, CPU)))
    texts = zip(prompts, responses, strict=True)
    expected = torch.cat([plain.forward(model.model, *text)[0] for text in texts])
    assert_close(found, expected, atol=1e-4, rtol=1e-4)
    ours, theirs = (
        torch.autograd.grad(own.logsumexp(-1).sum(), [*model.parameters()], materialize_grads=True)
        for own in (found, expected)
    )
    assert_close(ours, theirs, atol=2e-5 * max(own.abs().max().item() for own in theirs), rtol=1e-3)


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in QUICK else pytest.mark.full) for f in CAUSAL]
)
def test_each_row_has_its_plain_logits_and_gradient(family, monkeypatch):
    model, active = load(family)
    if family not in ("gptj", "falcon"):  # which left theirs within the supported versions
        assert active.get("packing") == (None if family in UNPACKED + HYBRIDS else True)
    assert active["shared_prompts"]
    monkeypatch.setattr(attention, "_LEAST_TILE", 3)
    for scores_a_call in (0, 2**20):  # a bucket for each row, and padded ones as on a GPU
        monkeypatch.setattr(batching, "_SCORES_A_CPU_CALL", scores_a_call)
        for shares in (False, True):
            assert_plain_gradient(model, shares, checkpointing=bool(scores_a_call))
    assert_plain_gradient(model, True, False, rows=[(1, 1), (2, 1)])


def test_longrope_goes_by_each_packed_rows_own_length():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope |= {"factor": 6.0, "original_max_position_embeddings": 16}
    model, active = load("llama", rope_parameters=rope)
    assert active["packing"]
    assert_plain_gradient(model, False, True)


def test_a_model_that_mixes_tokens_elsewhere_is_not_packed(caplog):
    model = tiny.model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _m, _x, y: y.cumsum(1))
    assert not enable_fast_paths(model, examine(model), Numerics(CPU))[1]["packing"]
    assert "packing is not exact" in caplog.text


def test_a_recurrent_state_without_a_gradient_is_not_shared(monkeypatch):
    record = prefixes._Recording._record

    def cut_off(layer, state, *name):
        record(layer, state.detach() if name[0] == "recurrent" else state, *name)

    monkeypatch.setattr(prefixes._Recording, "_record", cut_off)
    model = tiny.model("qwen3_5_text")
    _, active = enable_fast_paths(model, examine(model), Numerics(CPU), shares=True)
    assert not active["shared_prompts"]


def test_a_scan_that_starts_from_no_state_is_noticed_at_any_tolerance(monkeypatch):
    monkeypatch.setattr(Numerics, "tolerance", 9.0)
    monkeypatch.setattr(verify, "_GRADIENT_TOLERANCE", 9.0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_experts": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "use_mamba_kernels": False}
    config = JambaConfig(vocab_size=20, attn_layer_period=2, attn_layer_offset=1, **sizes, **heads)
    model = JambaForCausalLM(config).eval()
    _, active = enable_fast_paths(model, examine(model), Numerics(CPU), shares=True)
    assert active["kv_cache"] and not active["shared_prompts"] and not active["chunked_prefill"]


def test_a_model_in_training_can_be_pickled(make_trainer):
    layer = make_trainer("llama", "lora").model.base_model.model.model.layers[0].mlp
    states = torch.ones(1, 2, 32)
    assert torch.equal(pickle.loads(pickle.dumps(layer))(states), layer(states))


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way", tiny.WAYS)
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_hybrids_update_is_the_same_with_shared_prompts(make_trainer, family, way):
    method = {"name": "grpo", "rollouts": 12, "samples_per_prompt": 2, "batch_size": 12}
    gradients = []
    for shares in (True, False):
        memory = {"share_prompts": shares, "micro_batch_tokens": 90, "checkpointing": shares}
        trainer = make_trainer(family, way, method=method, memory=memory)
        assert trainer.fast_paths.get("shared_prompts", False) == shares
        perturb(trainer)
        gradients.append(first_update(trainer)[1])
    assert_close(*gradients, atol=2e-5, rtol=1e-3)


LENGTHS = st.lists(st.integers(1, 1000), min_size=1, max_size=30)


@given(LENGTHS, st.integers(1, 3000))
def test_packs_keep_to_the_budget_in_no_more_passes(lengths, budget):
    batches = packed_batches(lengths, budget)
    assert sorted(index for batch in batches for index in batch) == list(range(len(lengths)))
    assert all(len(own) == 1 or sum(lengths[at] for at in own) <= budget for own in batches)
    assert len(batches) <= len(token_batches(lengths, budget))


@pytest.mark.parametrize(("scores_a_call", "calls", "waste"), [(2**11, 32, 1.01), (2**20, 7, 1.4)])
def test_attention_costs_what_the_rows_need(monkeypatch, scores_a_call, calls, waste):
    monkeypatch.setattr(batching, "_SCORES_A_CPU_CALL", scores_a_call)
    lengths = random.Random(0).choices(range(20, 1001), k=32)
    buckets = Pack(lengths, CPU).buckets
    scores = sum(len(bucket.rows) * bucket.width * bucket.keys for bucket in buckets)
    assert len(buckets) <= calls and scores <= waste * sum(length**2 for length in lengths)


def test_sft_on_ragged_rows_reads_no_padding(make_offline, saved_model):
    lengths = random.Random(0).choices(range(20, 1001), k=16)
    rows = [{"prompt": "ab", "completion": "c" * (length - 4)} for length in lengths]
    model = {"name": saved_model("llama", max_position_embeddings=1000, num_hidden_layers=1)}
    data, memory = {"train": rows, "held_out": 0}, {"micro_batch_tokens": 4096}
    trainer, read = Trainer(make_offline("sft", model=model, data=data, memory=memory)), []
    trainer.model.model.embed_tokens.register_forward_hook(lambda _m, x, _y: read.append(x[0]))
    trainer.update()
    assert sum(ids.numel() for ids in read) == sum(lengths) - 16
    assert len(read) == 3 < len(token_batches(lengths, 4096))


HEAD_CASES = {
    "sft": {},
    "ppo": {"entropy_coef": 0.1},
    "nlpo": {"mask": {"top_k": 9}, "critic": "separate"},
    "grpo": {"samples_per_prompt": 3},
    "rft": {"samples_per_prompt": 3, "first_quantile": 0.1},
    "rloo": {"samples_per_prompt": 3},
}


@pytest.mark.rotated(at_most=2)
@pytest.mark.parametrize("name", HEAD_CASES)
def test_a_head_that_trains_has_its_gradient_from_one_product(make_config, make_offline, name):
    method = {"name": name, "batch_size": 6, "update_epochs": 1, **HEAD_CASES[name]}
    online = make_config(method=method, generation={"top_k": 20})
    config, gradients, products = make_offline(name) if name == "sft" else online, [], Counter()
    for tokens in (4, 1000):
        trainer = Trainer(config | {"memory": {"head_tokens": tokens}})
        perturb(trainer)
        rollouts = None if name == "sft" else trainer.generate()
        count_tokens(trainer.model.lm_head, products, tokens)
        gradients.append(first_update(trainer, rollouts)[1])
    assert_close(*gradients, atol=1e-5, rtol=1e-3)
    assert (products[4] == products[1000]) == (name != "rloo")  # whose ratio is a whole response's


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_fused_adapter_is_pefts(make_trainer, family):
    trainer = make_trainer(family, model={"lora": {"rank": 4, "alpha": 12}})
    perturb(trainer)
    ids, results = torch.tensor([tiny.ids_of("a plain text")]), []
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    for is_fused in (True, False):
        assert is_fused == any(type(m).__name__ == "FusedLora" for m in trainer.model.modules())
        logits = trainer.model(input_ids=ids).logits
        results.append((logits, torch.autograd.grad(logits.logsumexp(-1).sum(), weights)))
        trainer.close()
    assert_close(*results, atol=1e-4, rtol=1e-4)
