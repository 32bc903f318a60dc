"""How to use a saved model without onetrunk, as told by the files in its folder."""

import json
from pathlib import Path
from typing import Any

from safetensors import safe_open

from onetrunk.core.files import ADAPTER_CONFIG, BASE_FOLDER, holds_adapter
from onetrunk.core.template import Template

_COMPLETION = " A reply"


class SavedModel:
    def __init__(self, folder: Path) -> None:
        self.is_adapter = holds_adapter(folder)
        self.has_own_base = (folder / BASE_FOLDER).is_dir()
        config = _read(folder / (ADAPTER_CONFIG if self.is_adapter else "config.json"))
        self.adapter_base = config.get("base_model_name_or_path")
        names = config.get("architectures") or ()
        self.is_classifier = any(name.endswith("ForSequenceClassification") for name in names)
        self.is_encoder_decoder = (
            config.get("is_encoder_decoder") or config.get("task_type") == "SEQ_2_SEQ_LM"
        )
        self._sees_images = _is_wrapper(folder, config) and not self.is_encoder_decoder
        # peft reads no generation config from an adapter's folder.
        defaults = _read(folder / "generation_config.json") if self.is_adapter else {}
        self._ends = defaults.get("eos_token_id")
        form = _read(folder / "tokenizer_config.json").get("onetrunk_text_format") or {}
        self._template = Template(form.get("template") or "{prompt}")
        self._chats = (
            form.get("prompts") == "chat"
            and (not form.get("template") or form.get("chat") is True)
            and (folder / "chat_template.jinja").exists()
        )
        self._system = form.get("system")
        self._variables = form.get("chat_template_kwargs")
        self._completion = _COMPLETION if form.get("responses_open_with_space") else _COMPLETION[1:]

    def snippet(self, new_tokens: int, has_remote_code: bool) -> str:
        use = self._scoring_lines() if self.is_classifier else self._generating_lines(new_tokens)
        return "\n".join(
            [*self._loading_lines(", trust_remote_code=True" * has_remote_code), "", *use]
        )

    def _loading_lines(self, trust: str) -> list[str]:
        task = "Seq2SeqLM" if self.is_encoder_decoder else "CausalLM"
        task = "ImageTextToText" if self._sees_images else task
        kind = f"AutoModelFor{'SequenceClassification' if self.is_classifier else task}"
        imports = [f"from transformers import {kind}, AutoTokenizer"]
        model = [f"model = {kind}.from_pretrained(path{trust})"]
        if self.is_adapter and self.has_own_base:  # peft knows only where that was first saved
            imports = ["from peft import PeftModel", *imports]
            model = [
                f'base = {kind}.from_pretrained(path + "/{BASE_FOLDER}"{trust})',
                "model = PeftModel.from_pretrained(base, path)",
            ]
        elif self.is_adapter and self._sees_images:  # peft's own class may lack the vision tower
            imports = ["from peft import PeftModel", *imports]
            model = [
                f"base = {kind}.from_pretrained({self.adapter_base!r}{trust})",
                "if len(tokenizer) > len(base.get_input_embeddings().weight):  # added tokens",
                "    base.resize_token_embeddings(len(tokenizer))",
                "model = PeftModel.from_pretrained(base, path)",
            ]
        elif self.is_adapter:
            kind = f"AutoPeftModelFor{task}"
            imports = [f"from peft import {kind}", "from transformers import AutoTokenizer"]
            model = [f"model = {kind}.from_pretrained(path{trust})"]
        return [
            *imports,
            "",
            'path = "."  # this folder' + ", or its id on the Hub" * (not self.has_own_base),
            f"tokenizer = AutoTokenizer.from_pretrained(path{trust})",
            *model,
        ]

    def _generating_lines(self, new_tokens: int) -> list[str]:
        reply = "output[0]" if self.is_encoder_decoder else "output[0, ids.shape[1] :]"
        ends = "" if self._ends is None else f", eos_token_id={self._ends}"
        return [
            *self._encoding_lines(None),
            'ids, mask = inputs["input_ids"], inputs["attention_mask"]',
            "output = model.generate("
            f"input_ids=ids, attention_mask=mask, max_new_tokens={new_tokens}{ends})",
            f"print(tokenizer.decode({reply}, skip_special_tokens=True))",
        ]

    def _scoring_lines(self) -> list[str]:
        score = 'print(model(inputs["input_ids"]).logits.item())  # higher is better'
        return [*self._encoding_lines(self._completion), score]

    def _encoding_lines(self, completion: str | None) -> list[str]:
        """Write the lines that encode a text as the model's texts were in training."""
        text = self._template.prompt({name: f"Your {name}" for name in self._template.fields})
        if self._chats:
            chat = [{"role": "system", "content": self._system}] if self._system else []
            chat += [{"role": "user", "content": text}]
            chat += [{"role": "assistant", "content": completion}] if completion else []
            cue = "" if completion else "add_generation_prompt=True, "
            cue += f"**{self._variables!r}, " if self._variables else ""
            return [
                f"chat = {json.dumps(chat)}",
                f'inputs = tokenizer.apply_chat_template(chat, {cue}return_tensors="pt")',
            ]
        text = f"{self._system}\n\n{text}" if self._system else text
        text += self._template.continuation(completion) if completion else ""
        return [f'inputs = tokenizer({text!r}, return_tensors="pt")']


def _is_wrapper(folder: Path, config: dict[str, Any]) -> bool:
    """Recognise a vision-language model, or an adapter for one."""
    if not (weights := folder / "adapter_model.safetensors").is_file():
        return "vision_config" in config and "text_config" in config
    with safe_open(weights, "np") as file:
        return any(".language_model." in name for name in file.offset_keys())


def _read(file: Path) -> dict[str, Any]:
    return json.loads(file.read_text("utf-8")) if file.is_file() else {}
