"""The faster operations give the model's own values and gradients."""

import pytest
import torch
from torch.testing import assert_close

import tiny
from onetrunk.model.kernels import use_fast_kernels
from onetrunk.model.output_layer import OutputLayer


@pytest.mark.parametrize("trains_head", [True, False])
def test_a_model_is_unchanged_by_them(trains_head):
    own, fast = (tiny.model("gpt2", vocab_size=9001) for _ in range(2))
    use_fast_kernels(fast)
    assert isinstance(fast.transformer.h[0].mlp.act, torch.nn.GELU)
    assert isinstance(fast.lm_head, OutputLayer)
    ids, results = torch.randint(9001, (2, 7)), []
    for model in (own, fast):
        model.lm_head.requires_grad_(trains_head)
        output = model(ids, labels=ids)
        output.loss.backward()
        results.append((output.logits, {name: p.grad for name, p in model.named_parameters()}))
    assert_close(*results)
