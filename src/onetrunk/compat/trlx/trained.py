"""What `train` returns in place of trlX's trainer."""

import os
import shutil
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import peft
import transformers

from onetrunk.compat.trlx.configs import ILQLConfig, TRLConfig
from onetrunk.config.importers.trlx.task import find_sweeps
from onetrunk.core.errors import UsageError
from onetrunk.core.files import holds_adapter
from onetrunk.engine.memory.hardware import default_device
from onetrunk.model.loading.hub import NO_HUB_KERNELS
from onetrunk.training.loop import Run


@dataclass
class Trained:
    config: TRLConfig
    run: Run
    tokenizer: Any
    is_seq2seq: bool

    @cached_property
    def model(self) -> Any:
        """The saved one, loaded on first use."""
        folder, task = self.run.dir / "model", "Seq2SeqLM" if self.is_seq2seq else "CausalLM"
        if holds_adapter(folder):
            kind = getattr(peft, f"AutoPeftModelFor{task}")
        else:
            kind = getattr(transformers, f"AutoModelFor{task}")
        return kind.from_pretrained(folder, **NO_HUB_KERNELS).to(default_device())

    def generate(self, input_ids: Any, attention_mask: Any = None, **kwargs: Any) -> Any:
        if isinstance(self.config.method, ILQLConfig):
            raise UsageError(
                f"ILQL decodes with its Q heads. Run: onetrunk generate {self.run.dir} PROMPT"
            )
        device = self.model.device
        mask = None if attention_mask is None else attention_mask.to(device)
        settings = dict(self.config.method.gen_kwargs)
        settings |= {key: values[0] for key, values in find_sweeps(settings).items()} | kwargs
        return self.model.generate(input_ids=input_ids.to(device), attention_mask=mask, **settings)

    generate_eval = generate

    def save_pretrained(self, directory: str | os.PathLike[str] | None = None) -> None:
        """The run folder has the model already, so without a directory nothing is left to do."""
        if directory is not None:
            shutil.copytree(self.run.dir / "model", directory, dirs_exist_ok=True)
