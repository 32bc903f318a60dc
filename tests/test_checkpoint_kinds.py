"""Wrappers, mixtures, quantised checkpoints, other people's adapters and added tokens."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BitsAndBytesConfig,
    GenerationConfig,
)

import onetrunk
import plain
import tiny
from driving import perturb, rescored, step
from onetrunk import Trainer, UsageError, cli
from onetrunk.model.config import ModelConfig
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.training.run_folder.snippet import SavedModel
from together import assert_as_alone, job

IDS = torch.tensor([tiny.ids_of("some words")])
END = tiny.TOKENS.index("<user>")
LORA = {"lora": {"rank": 4}}
full = pytest.mark.full


def quick_only(quick, *rows):
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    return [pytest.param(*row, marks=() if at < quick else full) for at, row in enumerate(rows)]


@torch.no_grad()
def logits(model, ids=IDS):
    return model(input_ids=ids, use_cache=False).logits


def trained(trainer):
    return [name for name, weight in trainer.model.named_parameters() if weight.requires_grad]


def saved(model, name, tokenizer=None, **options):
    model.save_pretrained(name, **options)
    (tokenizer or tiny.tokenizer()).save_pretrained(name)
    return str(Path(name).absolute())


def assert_trains_exactly(trainer, load, reference=None):
    """Sampling, the update and the saved model agree, and the reference stays as it began."""
    perturb(trainer)
    assert step(trainer)["sampler_gap"] < 1e-3
    rollouts = trainer.generate()
    sequences, mask = rollouts.sequences, rollouts.mask
    found = plain.logprobs(load(trainer.save()), sequences)
    assert_close(found, rollouts.logprobs[mask], atol=1e-3, rtol=0)
    if reference is not None:
        own = rescored(trainer, sequences, reference=True).logprobs[mask]
        assert_close(own, plain.logprobs(reference, sequences), atol=1e-3, rtol=0)
        assert (own - found).abs().max() > 0.01


def assert_exports_alike(run):
    cli.main(["export", run, "out", "--checkpoint", "last"])
    for file in Path(run, "model").glob("*.safetensors"):
        assert_close(load_file(Path("out", file.name)), load_file(file))


@pytest.fixture
def ending_turns(monkeypatch):
    """Make `<user>` the end of a turn, as a chat template could."""
    own = property(lambda _: [END], lambda *_: None)
    monkeypatch.setattr(GeneratorSource, "end_of_turn_ids", own, raising=False)
    return monkeypatch


WRAPPED = [(family, way) for family in tiny.WRAPPERS for way in tiny.WAYS]


@pytest.mark.parametrize(("family", "way"), quick_only(1, *reversed(WRAPPED)))
def test_a_wrapper_trains_on_text_and_is_saved_as_it_came(make_trainer, saved_model, family, way):
    base = shutil.copytree(saved_model(family), "base")
    Path(base, "preprocessor_config.json").write_text("{}")
    trainer = make_trainer(way=way, model={"name": base})
    assert trainer.fast_paths["chunked_head"] and trainer.fast_paths["kv_cache"]
    assert all("language_model" in name or "lm_head" in name for name in trained(trainer))
    load = (lambda folder: plain.load(base, folder)) if way == "lora" else plain.load
    assert_trains_exactly(trainer, load, plain.load(base))
    folder = trainer.save()
    assert (folder / "preprocessor_config.json").exists()
    scope = {}
    exec(SavedModel(folder).snippet(2, False).replace('"."', repr(str(folder))), scope)
    assert_close(logits(scope["model"]), logits(trainer.model), atol=1e-4, rtol=0)


@full
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_wrapper_becomes_a_reward_model(make_offline, family):
    trainer = Trainer(make_offline("reward", family, "lora"))
    trainer.update()
    assert not any("vis" in name for name in trained(trainer))
    loaded = AutoModelForSequenceClassification.from_pretrained(trainer.save())
    assert logits(loaded).shape == (1, 1)


@full
def test_an_adapter_for_a_wrappers_text_class_still_applies(make_trainer, saved_model):
    base = AutoModelForCausalLM.from_pretrained(saved_model("qwen3_5"))
    base.name_or_path = saved_model("qwen3_5")
    settings = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(base, settings)
    trainer = make_trainer(model={"name": saved(adapted, "adapter")})
    assert_close(logits(trainer.model), logits(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "family", quick_only(1, *tiny.MIXED_FAMILIES, "qwen3_moe", "gpt_oss", "mixtral")
)
def test_default_lora_reaches_experts_and_mamba_layers(make_trainer, saved_model, family):
    trainer, base = make_trainer(family, "lora"), saved_model(family)
    names = trained(trainer)
    assert any(".experts.lora_B" in name for name in names) == (
        family not in ("falcon_h1", "bamba")
    )
    step(trainer), step(trainer)
    assert all(trainer.model.get_parameter(name).any() for name in names if ".experts." in name)
    assert_trains_exactly(trainer, lambda folder: plain.load(base, folder), plain.load(base))
    merged = make_trainer(model={"name": str(trainer.save())})
    assert_close(logits(merged.model), logits(trainer.model), atol=1e-3, rtol=0)


def test_the_experts_gradients_are_those_of_peft(make_offline, saved_model):
    lora = {"rank": 4, "targets": ["gate_proj", "up_proj", "down_proj"]}
    trainer = Trainer(make_offline("sft", "qwen3_moe", model={"lora": lora}))
    perturb(trainer)
    theirs = plain.load(saved_model("qwen3_moe"), trainer.save()).requires_grad_(True)
    for model in (trainer.model, theirs):
        model(input_ids=IDS, labels=IDS).loss.backward()
    assert len(trained(trainer)) == 12
    for name in trained(trainer):
        assert_close(trainer.model.get_parameter(name).grad, theirs.get_parameter(name).grad)


@full
@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("bamba", {"targets": ["out_proj"]}, "would do nothing"),
        ("llama", {"modules": ["lm_haed"]}, "no module 'lm_haed'"),
        ("llama", {"modules": ["layers"]}, "is a list"),
        ("t5", {"modules": ["shared"]}, "the encoder and the decoder share"),
        ("bart", {"modules": ["lm_head"]}, "the encoder and the decoder share"),
    ],
)
def test_what_lora_cannot_train_is_refused(make_trainer, family, lora, message):
    with pytest.raises(UsageError, match=message):
        make_trainer(family, model={"lora": lora})


@pytest.mark.parametrize(
    ("family", "lora"),
    quick_only(
        1,
        ("gemma2", {"modules": ["embed_tokens", "norm"]}),
        ("gemma2", {"modules": ["lm_head"]}),
        ("gpt2", {"modules": ["wte"]}),
        ("gpt2", {"modules": ["lm_head"]}),
        ("llama", {"modules": ["lm_head", "layers.2.mlp", "layers.1.self_attn"]}),
        ("gpt2", {"targets": ["c_attn", "lm_head"]}),
    ),
)
def test_named_modules_train_beside_the_adapters(make_trainer, saved_model, family, lora):
    trainer, base = make_trainer(family, model={"lora": lora}), saved_model(family)
    assert any("modules_to_save" in name for name in trained(trainer)) == ("modules" in lora)
    assert_trains_exactly(trainer, lambda folder: plain.load(base, folder), plain.load(base))
    for way in ({}, {"lora": lora}):
        later = make_trainer(model={"name": str(trainer.save()), **way})
        assert_close(logits(later.model), logits(trainer.model), atol=1e-4, rtol=0)
        assert not way or trained(later) == trained(trainer)
    merged = make_trainer(model={"name": str(trainer.save())}).save()
    assert_close(logits(plain.load(merged)), logits(trainer.model), atol=1e-4, rtol=0)


@full
def test_a_tied_embedding_of_any_name_stays_tied_through_stages(make_trainer, saved_model):
    model = {"name": saved_model("gpt2"), "lora": {"modules": ["wte"]}}
    for _ in range(2):
        trainer = make_trainer(model=model)
        perturb(trainer)
        model["name"] = str(trainer.save())
        for adapted in (trainer.model, plain.load(saved_model("gpt2"), model["name"])):
            assert adapted.get_output_embeddings().weight is adapted.get_input_embeddings().weight


def with_added_tokens():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["very", "long"])
    return tokenizer


@pytest.mark.parametrize(
    ("family", "way"),
    quick_only(
        1,
        ("gemma2", "lora"),
        ("llama", "lora"),
        ("llama", "full"),
        ("t5", "lora"),
        ("bart", "lora"),
        ("llava", "lora"),
        ("gemma4_text", "lora"),
    ),
)
def test_added_tokens_grow_the_embedding_and_train(make_config, saved_model, family, way):
    model, data = {"tokenizer": with_added_tokens()}, {"train": ["a very long day", "so long"]}
    trainer = Trainer(make_config(family, way, model=model, data=data))
    assert any("trainable_tokens" in name for name in trained(trainer)) == (way == "lora")

    def load(folder):
        if way != "lora":
            return plain.load(folder)
        base = plain.load(saved_model(family))
        base.resize_token_embeddings(tiny.VOCABULARY + 2)
        return peft.PeftModel.from_pretrained(base, folder)

    assert_trains_exactly(trainer, load)
    later, sequences = (
        Trainer(make_config(model={"name": str(trainer.save())})),
        trainer.generate().sequences,
    )
    expected = rescored(trainer, sequences).logprobs
    assert_close(rescored(later, sequences).logprobs, expected, atol=1e-4, rtol=0)


@full
@pytest.mark.parametrize(("name", "is_given"), [("sft", False), ("sft", True), ("reward", False)])
def test_added_tokens_in_spare_rows_train(make_offline, name, is_given):
    padded = tiny.model("llama")
    padded.resize_token_embeddings(tiny.VOCABULARY + 8)
    base = saved(padded, "padded")

    def train(steps, **how):
        model = {"name": plain.load(base) if is_given else base, "tokenizer": with_added_tokens()}
        config = make_offline(name, model=model | LORA, run={"dir": "run", "steps": steps})
        onetrunk.train(config, **how)
        return config | {"run": {}}

    config = train(1)
    if not is_given:
        trainer = Trainer(config)
        rows = [trainer.model.get_parameter(n) for n in trained(trainer) if "tokens_delta" in n]
        assert rows and all(len(part) == 2 for part in rows)
    if name == "sft":
        rows = peft.PeftConfig.from_pretrained("run/model").trainable_token_indices
        assert list(rows.values()) == 2 * [[tiny.VOCABULARY, tiny.VOCABULARY + 1]]
    if is_given:  # now only the record tells which tokens were added
        with_added_tokens().save_pretrained(base)
    train(2, resume=True)
    assert_exports_alike("run")


@full
@pytest.mark.parametrize(("family", "is_given"), [("llava", False), ("llama", True)])
def test_the_card_loads_an_adapter_with_added_tokens(make_trainer, saved_model, family, is_given):
    name = tiny.model(family) if is_given else saved_model(family)
    trainer = make_trainer(way="lora", model={"name": name, "tokenizer": with_added_tokens()})
    perturb(trainer)
    folder, scope = trainer.save(), {}
    exec(SavedModel(folder).snippet(2, False).replace('"."', repr(str(folder))), scope)
    assert_close(logits(scope["model"]), logits(trainer.model), atol=1e-4, rtol=0)


@full
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_reward_model_is_saved_with_all_that_its_adapter_trains(make_offline, precision):
    model = {
        "tokenizer": with_added_tokens(),
        "lora": {"modules": ["norm"]},
        "precision": precision,
    }
    method = {"zero_point_pairs": 1}
    trainer = Trainer(make_offline("reward", "qwen3_moe", model=model, method=method))
    perturb(trainer)
    loaded = AutoModelForSequenceClassification.from_pretrained(trainer.save())
    ids = torch.tensor([[7, tiny.VOCABULARY + 1, 9]])
    with torch.autocast("cpu", enabled=precision == "bf16"):
        states = [model.base_model(ids)[0].float() for model in (loaded, trainer.model)]
    assert_close(*states, atol=1e-4 if precision == "fp32" else 0.3, rtol=0)


@pytest.mark.parametrize(
    ("options", "added"),
    quick_only(
        1,
        ({"target_modules": ["q_proj", "lm_head"]}, 8),
        ({"target_modules": ["embed_tokens"]}, 0),
        ({"target_modules": ["q_proj"]}, 8),
        ({"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}, 8),
        ({"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}, 0),
    ),
)
def test_an_adapter_on_tied_tables_loads_as_in_peft(make_trainer, saved_model, options, added):
    base = plain.load(saved_model("gemma2"))
    base.resize_token_embeddings(tiny.VOCABULARY + added)
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=4, **options))
    with torch.no_grad():
        for weight in adapted.parameters():
            weight += 0.1 * torch.randn_like(weight) * weight.requires_grad
    folder = saved(adapted, "adapter", with_added_tokens() if added else None)
    for way in ({}, LORA):
        trainer = make_trainer(model={"name": folder, **way})
        again = make_trainer(model={"name": str(trainer.save())})
        for model in (trainer.model, again.model):
            assert_close(logits(model), logits(adapted), atol=1e-4, rtol=0)


def test_a_reward_adapter_scores_as_in_peft(make_trainer, saved_model):
    base = AutoModelForSequenceClassification.from_pretrained(saved_model("llama"), num_labels=1)
    settings = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=False
    )
    judge = peft.get_peft_model(base, settings).eval()
    trainer = make_trainer(rewards=[{"model": saved(judge, "judge")}])
    (reward,) = trainer._training._scorer_models
    assert_close(reward._logits(IDS.tolist()), logits(judge))


@pytest.mark.parametrize(
    "settings",
    quick_only(
        1,
        peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["norm"]),
        peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[]),
    ),
)
def test_a_peft_model_trains_its_adapter(make_offline, settings):
    model = peft.get_peft_model(tiny.model("llama"), settings)
    expected = {name for name, weight in model.named_parameters() if weight.requires_grad}
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    onetrunk.train(
        make_offline("sft", model={"name": model, "tokenizer": tiny.tokenizer()}, run={"steps": 3})
    )
    assert {n for n, w in model.named_parameters() if not torch.equal(w, before[n])} == expected
    assert ModelConfig(name=model, lora=None).way_of_training == "full"


@pytest.mark.parametrize(
    ("bits", "way"), quick_only(0, (4, "lora"), (8, "lora"), (4, "full"), (8, "top_layers"))
)
def test_a_checkpoint_in_bitsandbytes_trains(make_config, saved_model, bits, way):
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained(
        saved_model("llama"), quantization_config=settings, device_map="cpu"
    )
    config = make_config(
        way=way, model={"name": saved(packed, "packed")}, run={"dir": "run", "steps": 1}
    )
    trainer = Trainer(config | {"run": {}})
    assert any(not w.is_floating_point() for w in trainer.model.parameters()) == (way == "lora")
    assert (
        trainer._training.runner.numerics.quantization == {4: "nf4", 8: "int8"}[bits]
        or way != "lora"
    )
    dense = logits(packed.dequantize(torch.float32).float())
    assert_close(logits(trainer.model), dense, atol=1e-3 if bits == 4 else 0.5, rtol=0)
    assert onetrunk.train(config).metrics[0]["grad_norm"] > 0
    assert_exports_alike("run")
    cli.main(["export", "run", "merged", "--merge"])
    assert 0 < (logits(plain.load("merged")) - dense).abs().max() < 2


def as_quantised(folder, weights, **settings):
    save_file(weights, Path(folder, "model.safetensors"), {"format": "pt"})
    config = json.loads((path := Path(folder, "config.json")).read_text())
    path.write_text(json.dumps(config | {"quantization_config": settings}))


@pytest.mark.parametrize(
    ("way", "precision"),
    quick_only(1, ("lora", "fp32"), ("full", "fp32"), ("top_layers", "bf16"), ("lora", "bf16")),
)
def test_mxfp4_is_unpacked(make_trainer, way, precision):
    folder = saved(tiny.model("gpt_oss"), "packed")
    weights = load_file(Path(folder, "model.safetensors"))
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        shape = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.full((*shape, 16), 0xA1, dtype=torch.uint8)  # 0.5, -1
        weights[f"{name}_scales"] = torch.full(shape, 127 - 4, dtype=torch.uint8)
    as_quantised(folder, weights, quant_method="mxfp4")
    trainer = make_trainer(way=way, model={"name": folder, "precision": precision})
    for name, weight in trainer.model.named_parameters():
        if name.endswith("down_proj"):
            assert weight[0, :2, 0].tolist() == [0.5 / 16, -1 / 16]
    assert step(trainer)["grad_norm"] > 0
    merged = make_trainer(model={"name": str(trainer.save())})
    expected = logits(trainer.model)
    assert precision != "fp32" or torch.allclose(
        logits(plain.load(merged.save())), expected, atol=1e-3
    )


@full
def test_fp8_is_unpacked_and_other_methods_are_refused(make_trainer):
    folder = saved(tiny.model("llama"), "packed")
    weights = load_file(Path(folder, "model.safetensors"))
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (4 * weights[name]).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([n // 16 for n in weights[name].shape], 0.25)
    as_quantised(folder, weights, quant_method="fp8", weight_block_size=[16, 16])
    trainer, name = make_trainer(model={"name": folder}), "model.layers.0.mlp.up_proj.weight"
    assert_close(trainer.model.get_parameter(name), weights[name].float() / 4)
    assert_trains_exactly(trainer, plain.load)
    as_quantised(folder, weights, quant_method="gptq", bits=4)
    with pytest.raises(UsageError, match="quantised by gptq"):
        make_trainer(model={"name": folder})


def long_rope_model():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    rope |= {"factor": 4.0, "original_max_position_embeddings": 24}
    return saved(tiny.model("llama", rope_parameters=rope), "rope")


def test_long_rope_gives_each_row_what_it_has_alone(make_offline):
    folder, tokenizer = long_rope_model(), tiny.tokenizer()
    model, losses = plain.load(folder), []
    for row in tiny.DEMONSTRATIONS:
        reply = [*tiny.ids_of(row["completion"]), tiny.EOS]
        ids = torch.tensor([tokenizer.encode(row["prompt"]) + reply])
        logprobs = logits(model, ids)[0, -len(reply) - 1 : -1].log_softmax(-1)
        losses.append(-plain.chosen(logprobs, reply))
    loss = Trainer(make_offline("sft", model={"name": folder})).update()["loss"]
    assert loss == pytest.approx(torch.cat(losses).mean().item(), abs=1e-4)


def test_long_rope_samples_as_it_learns(make_trainer):
    metrics = step(make_trainer(way="top_layers", model={"name": long_rope_model()}))
    assert metrics["sampler_gap"] < 1e-4 and abs(metrics["kl"]) < 1e-4


@full
def test_long_rope_scores_each_text_as_alone(make_offline):
    trainer = Trainer(make_offline("reward", model={"name": long_rope_model()}))
    texts = [IDS[0].tolist(), 4 * IDS[0].tolist()]
    alone = torch.cat([logits(trainer.model, torch.tensor([ids])) for ids in texts])
    assert_close(trainer._training.runner.network.logits(texts, 1000), alone)


@pytest.mark.parametrize(
    ("name", "family"),
    quick_only(
        1,
        ("sft", "llama"),
        ("sft", "qwen3_moe"),
        ("sft", "t5"),
        ("sft", "llava"),
        ("reward", "gpt2"),
    ),
)
def test_16_bits_round_nothing_that_is_saved(make_offline, saved_model, name, family):
    model = tiny.model(family)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.01 * torch.randn_like(weight)
    folder = saved(model, "base", AutoTokenizer.from_pretrained(saved_model(family)))
    settings = {"name": folder, "top_layers": 1, "precision": "bf16"}
    trainer = Trainer(make_offline(name, model=settings))
    stored, found = (load_file(Path(f, "model.safetensors")) for f in (folder, trainer.save()))
    found.pop("score.weight", None)
    assert_close(found, stored, atol=0, rtol=0)


def with_untrained_end(family):
    model = tiny.model(family)
    with torch.no_grad():
        model.get_output_embeddings().weight[END] = model.get_output_embeddings().weight[END + 1]
    return saved(model, f"base-{family}")


@pytest.mark.parametrize(
    ("family", "more"),
    quick_only(
        1,
        ("llama", {}),
        ("gpt2", {}),
        ("gpt2", {"top_layers": 1}),
        ("llama", {"precision": "bf16"}),
    ),
)
def test_lora_learns_an_untrained_end_and_later_stages_stop_at_it(
    make_config, ending_turns, family, more
):
    base = with_untrained_end(family)
    config = make_config(way="lora", model={"name": base, **more}, run={"dir": "run", "steps": 2})
    onetrunk.train(config)
    ending_turns.delattr(GeneratorSource, "end_of_turn_ids")
    assert_exports_alike("run")
    cli.main(["export", "run", "merged", "--merge"])
    for folder in ("run/model", "out", "merged"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, END]
    before, after = (plain.load(f).get_output_embeddings().weight for f in (base, "merged"))
    assert (before != after).any(1).nonzero().tolist() == [[END]]
    assert_close(logits(plain.load("merged")), logits(plain.load(base, "out")), atol=1e-4, rtol=0)
    later = Trainer(make_config(way="lora", model={"name": "run"}))
    assert END in later._training.runner.stop_ids
    assert GenerationConfig.from_pretrained(later.save()).eos_token_id == [tiny.EOS, END]


@full
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_adapter_with_rows_gains_an_untrained_end(make_trainer, ending_turns, family):
    base = with_untrained_end(family)
    with ending_turns.context() as earlier:
        earlier.delattr(GeneratorSource, "end_of_turn_ids")
        first = make_trainer(way="lora", model={"name": base, "tokenizer": with_added_tokens()})
        perturb(first)
    second = make_trainer(way="lora", model={"name": str(first.save())})
    assert_close(logits(second.model), logits(first.model), atol=1e-4, rtol=0)
    perturb(second)
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(second.save())
    assert_close(logits(loaded), logits(second.model), atol=1e-4, rtol=0)
    for rows in loaded.active_peft_config.trainable_token_indices.values():
        assert rows == [tiny.VOCABULARY, tiny.VOCABULARY + 1, END]


@full
def test_a_trained_end_stops_sampling_and_keeps_its_rows(make_trainer, ending_turns):
    trainer = make_trainer("llama", "lora")
    assert END in trainer._training.runner.stop_ids
    assert all("lora_" in name for name in trained(trainer))


@pytest.mark.parametrize(
    ("family", "model"),
    quick_only(
        0,
        ("qwen3_moe", LORA),
        ("qwen3_5", LORA),
        ("gemma3", LORA),
        ("llama", {"top_layers": 1, "precision": "bf16"}),
    ),
)
def test_a_run_of_the_first_release_resumes_as_it_was_set_up(
    make_offline, monkeypatch, family, model
):
    def train(folder, steps, **how):
        config = make_offline(
            "dpo",
            family,
            model=model,
            optimizer={"schedule": "constant"},
            run={"dir": folder, "steps": steps},
        )
        onetrunk.train(config, **how)
        return next(map(load_file, Path(folder, "model").glob("*.safetensors")))

    with monkeypatch.context() as earlier:
        earlier.setattr(ModelConfig, "is_legacy", True)
        earlier.setattr(GeneratorSource, "record", lambda _: {})
        expected = train("whole", 3)
        train("run", 1)
    assert not any("experts" in name for name in expected)
    train("run", 2, resume=True)
    assert_close(train("run", 3, resume=True), expected, atol=0, rtol=0)
    assert_exports_alike("run")


@full
def test_the_first_releases_classifiers_take_long_rope_by_the_batch(
    make_offline, make_trainer, monkeypatch
):
    monkeypatch.setattr(ModelConfig, "is_legacy", True)
    trainer = Trainer(make_offline("reward", model={"name": long_rope_model()}))
    (reward,) = make_trainer(rewards=[{"model": str(trainer.save())}])._training._scorer_models
    short, long = IDS[0].tolist(), 4 * IDS[0].tolist()
    batch = torch.tensor([short + [tiny.PAD] * (len(long) - len(short)), long])
    for network in (trainer._training.runner.network, reward._classifier):
        assert_close(network.logits([short, long], 1000), logits(network.model, batch))


@full
@pytest.mark.parametrize("name", ["sft", "reward"])
def test_the_first_release_merges_into_tied_tables(make_offline, saved_model, monkeypatch, name):
    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
    adapted = peft.get_peft_model(plain.load(saved_model("gemma2")), settings)
    monkeypatch.setattr(ModelConfig, "is_legacy", True)
    trainer = Trainer(make_offline(name, model={"name": saved(adapted, "adapter")}))
    tables = [m.get_input_embeddings().weight for m in (trainer.model, adapted.merge_and_unload())]
    assert_close(*tables)


@full
def test_processes_train_these_as_one(saved_model):
    grown = saved(tiny.model("gemma2"), "grown", with_added_tokens())
    whole = {"lora": {"rank": 4, "modules": ["lm_head"]}}
    configs = {
        "experts": job("ppo", saved_model("qwen3_moe"), "lora"),
        "rows": job("ppo", grown, "lora"),
        "modules": job("sft", saved_model("llama"), model=whole),
        "wrapper": job("sft", saved_model("llava")),
    }
    assert_as_alone(["fsdp", "zero3"], configs)
