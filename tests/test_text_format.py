"""A run's text format: its keys, what later stages inherit, and what earlier versions stored."""

import json
import shutil
from datetime import date
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

import chatting
import onetrunk
import tiny
from chatting import TEMPLATE, A, U
from onetrunk import Trainer, UsageError, cli
from onetrunk.cli.inference import Candidate, load_settings
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.engine.ranks import tokens
from onetrunk.sampling.config import GenerationConfig
from onetrunk.sampling.stops import ResponseReader
from reading import written

ASKED = "<go>user:q<end><go>assistant:"
STORED = Path(__file__).with_name("stored_runs") / "format-1"


def sft(model, rows=({"prompt": "q", "completion": "a"},), **data):
    return {"model": model, "data": {"train": list(rows), **data}, "method": {"name": "sft"}}


def later(model, rows=("q",), **data):
    sections = {"method": {"name": "grpo", "rollouts": 8}, "generation": {"max_new_tokens": 1}}
    return Trainer(sft(model, rows, **data) | sections | {"rewards": [{"metric": "length"}]})


def prompt_of(trainer):
    return trainer.tokenizer.decode(trainer.generate().sequences.prompts[0])


def prompts_of_commands(model):
    """The ids with which `generate` and `eval` prompt a model for the text "q"."""
    Path("rows.txt").write_text("q\n")
    tables, original = [], tokens.tokenise

    def recording(*arguments):
        tables.append(original(*arguments))
        return tables[-1]

    with patch.object(tokens, "tokenise", recording):
        cli.main(["generate", model, "q", "--generation.max_new_tokens=1"])
        cli.main(["eval", model, "--data", "rows.txt", "--generation.max_new_tokens=1"])
    return [table[0][0].prompt for table in tables]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ({"system": "s"}, f"<go>system:s<end>{ASKED}"),
        pytest.param({"chat": False}, "q", marks=pytest.mark.full),
        pytest.param({"template": "so {prompt}:"}, "so q:", marks=pytest.mark.full),
        ({"chat_template": "own.jinja", "chat_template_kwargs": {"mood": "x"}}, f"x{ASKED}"),
    ],
)
def test_every_later_use_prompts_a_model_as_its_run_did(data, expected):
    Path("own.jinja").write_text("{{ mood }}" + TEMPLATE)
    Trainer(sft(chatting.save_model("base"), **data)).save("first")
    Path("own.jinja").unlink()
    trainer = later("first")
    assert prompt_of(trainer) == expected
    trainer.save("second")
    assert trainer.tokenizer.batch_decode(prompts_of_commands("second")) == [expected] * 2


def test_a_later_stage_may_state_its_own_format_or_have_other_rows():
    Trainer(sft(chatting.save_model("base"), template="so {prompt}:")).save("first")
    assert prompt_of(later("first", template="{prompt}!")) == "q!"
    assert prompt_of(later("first", chat=True)) == prompt_of(later("first", [[U("q")]])) == ASKED


def test_another_models_template_and_its_end_of_turn_are_used():
    trainer = later(chatting.save_model("base", None), chat_template=chatting.save_model("chat"))
    assert prompt_of(trainer) == ASKED
    assert trainer.tokenizer.decode(trainer._training._source.end_of_turn_ids) == "<end>"
    assert later("chat", chat=False)._training._source.end_of_turn_ids == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"chat_template": "absent.jinja"}, "there is no file"),
        ({"chat_template": "broken.jinja"}, "line 1"),
        ({"chat_template": "base"}, "has no chat template"),
        ({"chat_template_kwargs": {"mood": 1}}, "no row goes through a chat template"),
        ({"date": "soon"}, "should be a date"),
    ],
)
def test_a_bad_key_is_refused(data, cause):
    Path("broken.jinja").write_text("{% for turn in messages %}")
    with pytest.raises(UsageError, match=cause):
        Trainer(sft(chatting.save_model("base", None), **data))


def test_a_resumed_run_keeps_its_date_and_its_template():
    Path("own.jinja").write_text("{{ strftime_now('%d') }}" + TEMPLATE)
    config = sft(chatting.save_model("base"), chat_template="own.jinja") | {"run": {"dir": "run"}}
    with patch("onetrunk.training.text_format.date") as clock:
        clock.today.return_value = date(2020, 3, 4)
        onetrunk.train(config)
    resumed = Trainer(config, resume=True)
    assert resumed.tokenizer.decode(resumed._training._examples[0][0].prompt) == f"04{ASKED}"
    resumed.close()
    Path("own.jinja").write_text(TEMPLATE)
    with pytest.raises(UsageError, match="differs in the chat template"):
        Trainer(config, resume=True)


def test_rewards_read_tags_but_neither_the_stop_nor_padding():
    tokenizer = chatting.tokenizer()
    ids = tokenizer.encode("<think>so</think><pad>4<end>")
    reader = ResponseReader(tokenizer, GenerationConfig(), ids[-1:], True)
    assert reader.completion(ids, [U("q"), A("a"), U("r")]) == "<think>so</think>4"


def test_a_model_of_version_1_is_prompted_as_it_was():
    shutil.copytree(STORED, "stored")
    cli.main(["export", "stored/sft", "old"])
    stored = json.loads(Path("old/tokenizer_config.json").read_text())["onetrunk_text_format"]
    assert stored["format_version"] == 1 and Path("old/chat_template.jinja").exists()
    expected = [tiny.BOS, *tiny.ids_of("q")]
    assert prompts_of_commands("old") == prompts_of_commands("stored/sft") == [expected] * 2
    assert written(later("old").generate().sequences.prompts[0]) == "<s>q"


def test_stating_a_default_drops_what_would_be_inherited(saved_model):
    run = onetrunk.train(sft(saved_model("gpt2"), template="so {prompt}:", system="be"))
    assert prompt_of(later(str(run.dir), template=None, system=None)) == "<s>q"


def test_a_reward_model_leaves_a_text_prompt_to_its_encoder():
    form, row = StoredFormat(prompts="chat"), {"prompt": ASKED}
    assert form.as_in_training(row, "a", has_chat_template=True)[0] == row
    assert form.as_in_training(row, "a", has_chat_template=False)[0]["prompt"] == [U(ASKED)]


def test_a_flag_gives_a_model_that_learned_text_a_chat_template(saved_model):
    run = onetrunk.train(sft(saved_model("gpt2")))
    Path("own.jinja").write_text(TEMPLATE)
    candidate = Candidate("it", str(run.dir / "model"), None, None)
    settings = load_settings(
        candidate, {"data": {"train": ["-"]}}, ["--data.chat_template=own.jinja"]
    )
    assert settings.data.sends_as_chat(has_chat_template=True)


def borrowing_a_template(make_offline, way):
    template = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
    template += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    owner = tiny.tokenizer(chat_template=template)
    owner.add_tokens(["<|end|>", "<|assistant|>"], special_tokens=True)
    owner.save_pretrained("owner")
    data, run = {"chat_template": "owner"}, {"dir": "run"}
    return make_offline("sft", "llama", way, data=data, run=run)


@pytest.mark.parametrize("way", ["full", "lora"])
def test_a_borrowed_templates_markers_become_tokens(make_offline, way):
    first = Trainer(config := borrowing_a_template(make_offline, way))
    assert first.tokenizer.encode("<|end|>", add_special_tokens=False) == [tiny.VOCABULARY]
    assert tiny.VOCABULARY in first.model.generation_config.eos_token_id
    first.update()
    first.checkpoint()
    expected = first.update()["loss"]
    assert Trainer(config, resume=True).update()["loss"] == expected
    cli.main(["export", "run", "out"])
    assert len(AutoTokenizer.from_pretrained("out")) == tiny.VOCABULARY + 2


def test_top_layers_alone_are_refused_tokens_that_they_cannot_learn(make_offline):
    with pytest.raises(UsageError, match=r"<\|end\|>.* never trained\. Set model\.lora"):
        Trainer(borrowing_a_template(make_offline, "top_layers"))


def test_the_tag_that_ends_a_turn_in_a_file_becomes_a_token(make_offline):
    Path("own.jinja").write_text(
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    data = {"train": [{"prompt": "q", "completion": "a"}], "chat_template": "own.jinja"}
    trainer = Trainer(make_offline("sft", "llama", data=data))
    assert trainer._training._examples[0][0].response == [*tiny.ids_of("a"), tiny.VOCABULARY]
    assert tiny.VOCABULARY in trainer.model.generation_config.eos_token_id
