"""Losses and gradient norms beside those of TRL's trainers. With -s, both are printed."""

import pytest
from datasets import Dataset

import chatting
import tiny
from chatting import TEMPLATE, TOOLS, A, T, U, call
from onetrunk import Trainer

pytestmark = pytest.mark.full

# TRL finds the assistant's turns by these tags.
TAGGED = TEMPLATE.replace("{{ turn.content }}", "{% set said %}{{ turn.content }}").replace(
    "{% endfor %}<end>",
    "{% endfor %}<end>{% endset %}{% if turn.role == 'assistant' %}"
    "{% generation %}{{ said }}{% endgeneration %}{% else %}{{ said }}{% endif %}",
)
PORTS = ("Dover", "Cork", "Oslo", "Le Havre")
CHATS = [
    {"messages": [U(f"{p}?"), A("", tool_calls=call(port=p)), T("6"), A(f"At six in {p}.")]}
    for p in PORTS
]
PAIRS = [
    {"prompt": [U(f"{p}?")], "chosen": [A("", tool_calls=call(port=p))], "rejected": [A("No.")]}
    for p in PORTS
]


@pytest.mark.parametrize(("method", "rows"), [("sft", CHATS), ("dpo", PAIRS)])
def test_the_loss_and_the_gradient_norm_agree(method, rows):
    import trl

    rows, model = [row | {"tools": TOOLS} for row in rows], chatting.save_model("base", TAGGED)
    sections = {"model": model, "data": {"train": rows, "held_out": 0}, "method": {"name": method}}
    ours = Trainer(sections).update()

    options = {"per_device_train_batch_size": len(rows), "max_steps": 1, "logging_steps": 1}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    if method == "sft":
        kind, settings = trl.SFTTrainer, trl.SFTConfig("trl", assistant_only_loss=True, **options)
    else:
        kind, settings = trl.DPOTrainer, trl.DPOConfig("trl", beta=0.1, **options)
    trainer = kind(
        model,
        args=settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=chatting.tokenizer(TAGGED),
    )
    trainer.train()
    theirs = trainer.state.log_history[0]
    for name in ("loss", "grad_norm"):
        print(f"{method} {name}: {ours[name]:.6f}, and in TRL {theirs[name]:.6f}")
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4)


@pytest.mark.parametrize("name", ["dpo", "simpo", "kto"])
def test_four_steps_on_full_batches_agree(make_offline, saved_model, name):
    import trl
    from trl.experimental import cpo

    method = {"kto": {"good_weight": 2}, "simpo": {"loss": "simpo"}}.get(name, {})
    optimizer = {"lr": 2e-3, "schedule": "constant", "betas": [0.9, 0.999]}
    config = make_offline("kto" if name == "kto" else "dpo", method=method, optimizer=optimizer)
    rows, model = Dataset.from_list(config["data"]["train"]), saved_model("gpt2")
    # KTO pairs a prompt with the response before it, and TRL first shuffles the rows like this.
    trainer = Trainer(config | {"data": {"train": rows.shuffle(seed=42).to_list()}})
    ours = [trainer.update() for _ in range(4)]

    options = {"per_device_train_batch_size": len(rows), "max_steps": 4, "logging_steps": 1}
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    options |= {"learning_rate": 2e-3, "lr_scheduler_type": "constant"}
    if name == "dpo":
        kind, settings = trl.DPOTrainer, trl.DPOConfig("trl", beta=0.1, **options)
    elif name == "simpo":
        options |= {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2, "simpo_gamma": 0.5}
        kind, settings = cpo.CPOTrainer, cpo.CPOConfig("trl", **options)
    else:
        options["desirable_weight"] = 2
        kind, settings = trl.KTOTrainer, trl.KTOConfig("trl", **options)
        assert ours[-1]["baseline"] > 0
    peer = kind(
        model,
        args=settings,
        train_dataset=rows,
        processing_class=tiny.tokenizer(),
    )
    peer.train()
    for figure in ("loss", "grad_norm"):
        found, theirs = (
            [line[figure] for line in log[:4]] for log in (ours, peer.state.log_history)
        )
        print(f"{name} {figure}: {found}, and in TRL {theirs}")
        assert found == pytest.approx(theirs, rel=1e-3)
