"""The tokens that end a turn: stopping at them, and training their rows if nothing has."""

from copy import deepcopy
from typing import Any

from onetrunk.core.errors import UsageError
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.vocabulary import find_untrained
from onetrunk.model.patches.undo import patch


def declared_ends(*owners: Any) -> list[int]:
    """List the end tokens of these configs and tokenizers, in order and each once."""
    declared = [getattr(owner, "eos_token_id", None) for owner in owners]
    lists = [ids if isinstance(ids, list | tuple) else [ids] for ids in declared]
    return list(dict.fromkeys(token for ids in lists for token in ids if token is not None))


def declare_turn_ends(model: Any, source: GeneratorSource) -> bool:
    """Add the ends of a turn to the model's generation config. Return whether it lacked any."""
    known = declared_ends(model.generation_config)
    if not (new := [token for token in _turn_ends(source) if token not in known]):
        return False
    defaults = deepcopy(model.generation_config)
    known = known or declared_ends(model.config.get_text_config(), source.tokenizer)
    defaults.eos_token_id = list(dict.fromkeys([*known, *new]))
    # transformers would make such a config anew from the model's.
    defaults._from_model_config = False
    patch(model, "generation_config", defaults)
    return True


def find_rows_to_train(model: Any, source: GeneratorSource) -> list[int]:
    """Find the tokens that frozen tables could never learn: added ones, and untrained ends."""
    if source.settings.way_of_training == "full":
        return []
    rows = sorted({*source.added_ids, *find_untrained(model, _turn_ends(source))})
    padding = {source.tokenizer.pad_token_id} - set(_turn_ends(source))  # never read or written
    if (needed := sorted(set(rows) - padding)) and not source.settings.lora:
        names = ", ".join(source.tokenizer.convert_ids_to_tokens(needed[:5]))
        raise UsageError(
            f"model.top_layers freezes the embedding and the head, in which {names} never "
            "trained. Set model.lora as well, which trains such rows, or train the whole model."
        )
    return rows


def _turn_ends(source: GeneratorSource) -> list[int]:
    ends = [] if source.settings.is_legacy else source.end_of_turn_ids
    return [token for token in ends if token < source.vocabulary]
