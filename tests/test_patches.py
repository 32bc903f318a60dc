"""A run leaves its model's modules and the libraries as it found them."""

import logging

import pytest
import torch
from safetensors import safe_open
from torch.testing import assert_close
from transformers import modeling_utils

import onetrunk
import tiny
from driving import assert_same_rollouts

GROUPS = {"name": "grpo", "samples_per_prompt": 3}


def structure(model):
    return {
        path: (
            type(module),
            "forward" in vars(module),
            {name: value for name, value in vars(module).items() if isinstance(value, float)},
        )
        for path, module in model.named_modules()
    }


def given(model):
    return {"name": model, "tokenizer": tiny.tokenizer()}


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_train_undoes_its_changes(make_config, family):
    model = tiny.model(family)
    before, sdpa = structure(model), modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"]
    onetrunk.train(make_config(model=given(model), method=GROUPS, run={"steps": 1}))
    assert structure(model) == before
    assert modeling_utils.ALL_ATTENTION_FUNCTIONS["sdpa"] is sdpa
    assert modeling_utils.safe_open is safe_open and torch.backends.cuda.cudnn_sdp_enabled()
    assert not logging.getLogger("bitsandbytes.autograd._functions").filters


def test_a_failed_run_undoes_them_too(make_config):
    model = tiny.model("gpt2")
    before = structure(model)
    with pytest.raises(Exception, match="division by zero"):
        onetrunk.train(make_config(model=given(model), rewards=[lambda completions: 1 / 0]))
    assert structure(model) == before


def test_a_closed_trainer_gives_its_model_back_and_can_go_on(make_trainer):
    model = tiny.model("gpt2")
    before = structure(model)
    trainer = make_trainer(model=given(model))
    during, rollouts = structure(model), trainer.generate()
    trainer.close()
    assert structure(model) == before != during
    assert_same_rollouts(trainer.generate(), rollouts)
    assert structure(model) == during


def test_a_model_with_weights_of_two_precisions_still_runs(make_trainer):
    model, ids = tiny.model("llama"), torch.tensor([[2, 7, 8]])
    trainer = make_trainer(way="top_layers", model=given(model) | {"precision": "bf16"})
    during = model(ids).logits
    trainer.close()
    assert_close(model(ids).logits.float(), during, atol=0.05, rtol=0)
