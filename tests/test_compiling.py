"""`speed.compile` gives the plain gradient from few compilations, or steps aside."""

import pytest
import torch
from torch.testing import assert_close

from driving import first_gradient, perturb, step
from onetrunk.model.patches import compiling

COMPILE = {"compile": True}


@pytest.fixture
def backend(monkeypatch):
    """Sets what dynamo's graphs are handed to, since making machine code takes a minute."""

    def use(compile_graph):
        own = torch.compile
        monkeypatch.setattr(
            torch,
            "compile",
            lambda f, dynamic, options: own(f, dynamic=dynamic, backend=compile_graph),
        )

    yield use
    compiling._compile.cache_clear()
    torch.compiler.reset()


def assert_plain_gradient(make_trainer, trainer, *args):
    plain = make_trainer(*args)
    for each in (trainer, plain):
        perturb(each)
    rollouts = plain.generate()
    found, expected = (first_gradient(each, rollouts) for each in (trainer, plain))
    assert_close(found, expected, atol=1e-5, rtol=1e-3)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize(("family", "way"), [("gpt2", "full"), ("llama", "lora"), ("t5", "full")])
def test_batches_of_every_shape_need_few_compilations(make_trainer, backend, family, way):
    graphs, calls = [], []

    def counting(graph, _inputs):
        graphs.append(torch.is_grad_enabled())
        return lambda *args: calls.append(1) or graph(*args)

    backend(counting)
    memory = {"micro_batch_tokens": 64, "checkpointing": family == "llama"}
    trainer = make_trainer(family, way, speed=COMPILE, memory=memory)
    calls.clear()
    trainer.generate()
    assert calls
    assert_plain_gradient(make_trainer, trainer, family, way)
    for _ in range(3):
        step(trainer)
    assert trainer.fast_paths["compile"]
    for_the_update, for_decoding = graphs.count(True), graphs.count(False)
    assert for_the_update <= 12 and for_decoding <= 6 and len(calls) > 60


def test_the_real_compiler_gives_the_plain_gradient(make_trainer, backend):
    trainer = make_trainer(speed=COMPILE, memory={"checkpointing": True})
    assert_plain_gradient(make_trainer, trainer)
    assert trainer.fast_paths["compile"]


@pytest.mark.full
def test_compiled_decoding_in_16_bits_reads_weights_that_are_cast_once(make_trainer, backend):
    dtypes = set()

    def noting(graph, inputs):
        if not torch.is_grad_enabled():
            dtypes.update(x.dtype for x in inputs if torch.is_tensor(x) and x.ndim == 2)
        return graph

    backend(noting)
    trainer = make_trainer(speed=COMPILE, model={"precision": "bf16"})
    assert step(trainer)["sampler_gap"] < 0.1 and torch.float32 not in dtypes


def failing(_graph, _inputs):
    raise OSError("there is no compiler")


def wrong(graph, _inputs):
    return lambda *args: [1.1 * output for output in graph(*args)]


@pytest.mark.parametrize(("broken", "cause"), [(failing, "no compiler"), (wrong, "is not that of")])
def test_a_broken_compiler_is_left_with_a_notice(make_trainer, backend, caplog, broken, cause):
    backend(broken)
    trainer = make_trainer(speed=COMPILE)
    assert not trainer.fast_paths["compile"]
    assert caplog.text.count("runs uncompiled") == 1 and cause in caplog.text
    assert_plain_gradient(make_trainer, trainer)


def test_a_compiler_that_fails_in_mid_pass_spares_the_recomputation(make_trainer, backend):
    is_broken = []
    backend(lambda graph, inputs: failing(graph, inputs) if is_broken else graph)
    trainer = make_trainer(speed=COMPILE, memory={"checkpointing": True, "micro_batch_tokens": 1})

    def break_it(*_):
        if torch.is_grad_enabled() and not is_broken:
            is_broken.append(True)
            trainer.model.transformer.h[2].mlp.act = torch.nn.Sequential(torch.nn.GELU("tanh"))

    trainer.model.transformer.h[2].register_forward_pre_hook(break_it)
    assert_plain_gradient(make_trainer, trainer)
    assert is_broken and not trainer.fast_paths["compile"]
