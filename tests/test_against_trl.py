"""The first step on tool-calling chats, beside that of TRL's trainers."""

import pytest
from datasets import Dataset

import chatting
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
    """With -s, it prints both sides' figures."""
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
