"""The operators that a token launches and the host's waits, as `docs/speed.md` states them."""

import pytest

import fake_cuda

GROUPS = {"name": "grpo", "samples_per_prompt": 3}


@pytest.fixture
def sample(make_trainer, saved_model):
    def count(way, blocks, tokens):
        model = {"name": saved_model("qwen3", num_hidden_layers=blocks)}
        generation = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        trainer = make_trainer("qwen3", way, model=model, generation=generation)
        with fake_cuda.counting() as work:
            trainer.generate()
        return work

    return count


def test_a_token_keeps_to_its_budget_and_lora_adds_nothing(sample):
    assert count_operators(sample, "lora") <= count_operators(sample, "full")


def count_operators(sample, way):
    """Those of a token in a model of 28 blocks."""
    short, long, deeper_short, deeper = (sample(way, b, t) for b in (1, 2) for t in (9, 17))
    one, two = (
        (long.operators - short.operators) / 8,
        (deeper.operators - deeper_short.operators) / 8,
    )
    assert two - one <= 65 and one - (two - one) <= 120
    assert long.replays - short.replays == 8 and long.captures == 1
    assert long.waits - short.waits == 1
    return one + 27 * (two - one)


@pytest.mark.rotated(at_most=1)
@pytest.mark.parametrize("way, method", [("full", {}), ("lora", GROUPS)])
def test_an_optimizer_batch_waits_three_times_however_it_is_split(make_trainer, way, method):
    def count_waits(epochs, **memory):
        trainer = make_trainer(
            "qwen3", way, method=method | {"update_epochs": epochs}, memory=memory
        )
        rollouts = trainer.generate()
        with fake_cuda.counting() as work:
            updates = trainer.update(rollouts)["updates"]
        return work.waits, updates

    (waits, updates), (more_waits, more_updates) = (
        count_waits(1),
        count_waits(2, micro_batch_tokens=16),
    )
    assert more_waits - waits == 3 * (more_updates - updates) > 0
