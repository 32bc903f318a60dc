"""Settling a run's text format: what it inherits, its chat template, and what ends a turn."""

import logging
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from onetrunk.config.schema import Config
from onetrunk.core.errors import UsageError
from onetrunk.data.columns.table import Rows
from onetrunk.data.config import DataConfig, TextFormat
from onetrunk.data.tokens.chat_template import BUNDLED
from onetrunk.data.tokens.markers import TAG
from onetrunk.data.tokens.prompts import PromptEncoder
from onetrunk.data.tokens.text_format import StoredFormat
from onetrunk.engine import ranks
from onetrunk.model.loading import hub
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.source import ModelSource

logger = logging.getLogger(__name__)

_INHERITED = ("template", "chat", "system", "chat_template_kwargs", "max_prompt_tokens", "truncate")
_KEY = "data.chat_template"


def carry_over(config: Config, settings: Mapping[str, Any]) -> Config:
    """Give a config the format version and the date of the run that it resumes."""
    then = settings["data"]
    keys = {"format_version": min(then.get("format_version", 1), config.data.format_version)}
    if keys["format_version"] == 1 and config.data.chat is False:
        keys["chat"] = then.get("chat", "auto")  # which under that version means the same
    if config.data.date is None:
        keys["date"] = then.get("date")
    return config.model_copy(update={"data": config.data.model_copy(update=keys)})


def inherit(data: DataConfig, source: ModelSource, rows: Rows | None = None) -> DataConfig:
    """Fill in the keys that are not stated from the run that made the model.

    Given the rows, it leaves out the keys that cannot apply to them.
    """
    earlier = StoredFormat.kept_by(source.tokenizer)
    if earlier is None or data.format_version == 1:
        return data
    theirs, defaults = earlier.prompting_keys(), TextFormat().format_keys()
    names = {name for name in _INHERITED if theirs[name] != defaults[name]} - data.model_fields_set
    if theirs["chat"] is not True and (data.chat is True or data.chat_template):
        names -= {"template", "chat"}
    if theirs["chat"] is False and data.template is not None:
        names -= {"chat"}  # the template says as much
    if rows is not None:
        kinds = rows.prompt_kinds
        if kinds != {"text"}:
            names -= {"template"}
        if "text" not in kinds:
            names -= {"chat"}
        if "none" in kinds:
            names -= {"max_prompt_tokens", "system", "chat_template_kwargs"}
    return data.model_copy(update={name: theirs[name] for name in names})


def settle_for_training(
    stated: DataConfig, source: ModelSource, rows: Rows, held_out: Rows | None
) -> DataConfig:
    """Decide all of a run's format, and give it to the tokenizer, with which it is saved."""
    data, tokenizer = inherit(stated, source, rows), source.tokenizer
    if inherited := [name for name in _INHERITED if getattr(data, name) != getattr(stated, name)]:
        listed = ", ".join(f"data.{name} {getattr(data, name)!r:.80}" for name in inherited)
        logger.warning(f"As in the run that made the model: {listed}.")
    data = _send_episodes_as_chats(data, rows)
    if data.format_version > 1:
        keys: dict[str, Any] = {"date": data.date or ranks.all_gather(str(date.today()))[0]}
        has_template = bool(data.chat_template or tokenizer.chat_template)
        # Chats give a base model a plain template, which does not make its text prompts chats.
        kinds = rows.prompt_kinds | (held_out.prompt_kinds if held_out else set())
        is_mixed = "text" in rows.prompt_kinds and "chat" in kinds
        if data.chat == "auto" and (rows.prompts_are_inferred if has_template else is_mixed):
            keys["chat"] = False
        data = data.model_copy(update=keys)
    _prepare_chats(data, source, [rows, *([held_out] if held_out else [])], trains=True)
    form = StoredFormat.of_data(data, rows, tokenizer)
    form.warn_if_changed(tokenizer)
    form.hand_to(tokenizer)
    return data


def settle_for_use(data: DataConfig, source: ModelSource, rows: Rows) -> DataConfig:
    """Prepare a model to be prompted with these rows, by a command that does not train it."""
    if data.chat == "auto" and rows.prompts_are_inferred:  # as in training
        data = data.model_copy(update={"chat": False})
    data = _send_episodes_as_chats(data, rows)
    _prepare_chats(data, source, [rows], trains=False)
    StoredFormat.of_data(data, rows, source.tokenizer).hand_to(source.tokenizer)
    return data


def _send_episodes_as_chats(data: DataConfig, rows: Rows) -> DataConfig:
    """An episode is a chat, even where a template would leave a prompt as plain text."""
    needs_saying = rows.purpose == "episodes" and data.chat == "auto" and data.template is not None
    return data.model_copy(update={"chat": True}) if needs_saying else data


def _prepare_chats(
    data: DataConfig, source: ModelSource, datasets: list[Rows], trains: bool
) -> None:
    """Give the tokenizer its chat template, and tell the model which tokens end a turn."""
    tokenizer = source.tokenizer
    if data.chat_template is not None:
        _install_chat_template(data.chat_template, source, trains)
    kinds = {kind for rows in datasets for kind in rows.prompt_kinds}
    as_chat = "text" in kinds and data.sends_as_chat(bool(tokenizer.chat_template))
    is_chat = as_chat or "chat" in kinds
    if datasets[0].purpose == "episodes":  # they have no use for the plain template of base models
        is_chat = bool(tokenizer.chat_template)
    if not is_chat:
        earlier = StoredFormat.kept_by(tokenizer) or StoredFormat()
        if data.chat_template_kwargs and data.chat_template_kwargs != earlier.chat_template_kwargs:
            raise UsageError(
                "data.chat_template_kwargs: no row goes through a chat template. Set data.chat to "
                "true, or remove the key."
            )
    elif isinstance(source, GeneratorSource):
        encoder = PromptEncoder(data, source)
        encoder.ensure_chat_template()
        if source.response_continues_prompt:
            source.end_of_turn_ids = encoder.chats.end_of_turn_ids
    elif data.chat is True and not tokenizer.chat_template:
        raise UsageError(f"data.chat: this tokenizer has no chat template. Name one in {_KEY}.")


def read_chat_template(name: str) -> tuple[Any, list[str]]:
    """Read a file's or a model's chat template, and the special tokens that it writes."""
    if name == BUNDLED.stem:
        return BUNDLED.read_text("utf-8"), ["<|im_start|>", "<|im_end|>"]
    if not Path(name).is_file():
        if name.endswith((".jinja", ".j2")):
            raise UsageError(f"{_KEY}: there is no file {name}.")
        owner = hub.load_tokenizer(_KEY, hub.model_folder(name), can_trust=False)
        if not owner.chat_template:
            raise UsageError(f"{_KEY}: {name!r} has no chat template.")
        special = (token.content for token in owner.added_tokens_decoder.values() if token.special)
        return owner.chat_template, [text for text in special if text in str(owner.chat_template)]
    try:
        return Path(name).read_text("utf-8-sig"), []
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{_KEY}: cannot read {name}: {error}") from error


def _install_chat_template(name: str, source: ModelSource, trains: bool) -> None:
    tokenizer = source.tokenizer
    template, special = read_chat_template(name)
    if "messages" not in str(template):
        raise UsageError(f"{_KEY}: {name} is no chat template, since it does not read `messages`.")
    tokenizer.chat_template = template
    try:
        special += _find_closing_tags(tokenizer)
    except TemplateSyntaxError as error:
        raise UsageError(f"{_KEY}: {name}, line {error.lineno}: {error.message}") from error
    except Exception:  # it may need other messages, and the rows will tell
        pass
    vocabulary = tokenizer.get_vocab()
    missing = [text for text in dict.fromkeys(special) if text not in vocabulary]
    # A model that does not train could make nothing of a new token, so it reads them as text.
    if missing and trains and not source.table.add_markers(missing):
        raise UsageError(
            f"{_KEY}: the tokenizer lacks {', '.join(missing[:5])}, and this model's embedding "
            "cannot grow. Merge its adapter, if it has one, or choose another template."
        )


def _find_closing_tags(tokenizer: Any) -> list[str]:
    """Find the tags after an answer, if no token ends it. As text, the model would spell them."""
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Zq"}]
    closing = tokenizer.apply_chat_template(turns, tokenize=False).partition("Zq")[2]
    tokens = (token.content.strip() for token in tokenizer.added_tokens_decoder.values())
    return [] if any(text and text in closing for text in tokens) else TAG.findall(closing)
