"""The state of a batch that is being continued one token at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onetrunk.model.cache import RowChange, change_rows, sized_cache
from onetrunk.model.language_model import Encoded, LanguageModel, States
from onetrunk.model.surgery import hidden_in, recording
from onetrunk.ops.batching import pad
from onetrunk.types import FrozenStates, Ids


class Decoding:
    """Alternate `next_states` with `advance`. With `record`, frozen work is kept for later."""

    def __init__(self, prompts: list[Ids], max_new_tokens: int, record: bool) -> None:
        self._prompts = prompts
        self._max_new_tokens = max_new_tokens
        self._record = record
        self._active = list(range(len(prompts)))
        self._encoder_states: Tensor | None = None
        self._block_states: Tensor | None = None
        self._started = False

    def next_states(self, model: LanguageModel) -> States:
        """For each active row, the state that predicts its next token."""
        if not self._started:
            self._start(model)
        if self._cache is None:
            return self._without_cache(model)
        options: dict[str, Any] = {model.anatomy.cache_keyword: self._cache, "use_cache": True}
        if model.anatomy.takes_positions:
            options["position_ids"] = (self._mask.cumsum(-1) - 1).clamp(min=0)[:, self._seen :]
        return self._run(model, self._ids[:, self._seen :], self._mask, **options)[:, -1]

    def advance(self, tokens: Tensor, keep: list[int]) -> None:
        """Appends a token to each active row, and goes on with the rows `keep` in that order."""
        self._seen = self._ids.shape[1]
        self._ids = torch.cat([self._ids, tokens[:, None]], 1)
        self._mask = F.pad(self._mask, (0, 1), value=1)
        if keep == list(range(len(self._active))):
            return
        change = RowChange.keeping(keep, tokens.device)
        self._active = [self._active[row] for row in keep]
        self._ids, self._mask = self._ids[change.kept], self._mask[change.kept]
        if self._encoded is not None:
            self._encoded = Encoded(*(part[change.kept] for part in self._encoded))
        if self._cache is not None:
            change_rows(self._cache, change)

    def frozen_states(self, row: int, response_length: int) -> FrozenStates:
        """Copies without padding, so that the batch's buffers can be freed."""
        encoder = blocks = None
        if self._encoder_states is not None:
            encoder = self._encoder_states[row, : len(self._prompts[row])].clone()
        if self._block_states is not None:
            end = self._context_width + response_length - 1
            blocks = self._block_states[row, self._padding[row] : end].clone()
        return FrozenStates(encoder, blocks)

    def _start(self, model: LanguageModel) -> None:
        contexts = [model.context(prompt) for prompt in self._prompts]
        self._ids, self._mask = pad(contexts, model.device, "left")
        self._context_width = self._ids.shape[1]
        self._padding = [self._context_width - len(context) for context in contexts]
        self._seen = 0
        self._encoded = model.encode(self._prompts)
        if self._record and self._encoded is not None and model.shortcuts.frozen_encoder:
            self._encoder_states = self._encoded.states
        steps = self._max_new_tokens - 1  # the last token is never read
        self._cache = sized_cache(model.model.config, steps) if model.shortcuts.kv_cache else None
        self._started = True

    def _run(self, model: LanguageModel, ids: Tensor, mask: Tensor, **options: Any) -> States:
        frozen = model.shortcuts.frozen_blocks
        if not (self._record and frozen):
            return model.decode(ids, mask, self._encoded, **options)
        with recording(
            model.model.get_submodule(f"{model.anatomy.blocks}.{frozen[-1]}")
        ) as outputs:
            states = model.decode(ids, mask, self._encoded, **options)
        hidden = hidden_in(outputs[0])
        if self._block_states is None:
            width = self._context_width + self._max_new_tokens - 1
            self._block_states = hidden.new_empty(len(self._prompts), width, *hidden.shape[2:])
        self._block_states[self._active, self._seen : self._ids.shape[1]] = hidden
        return states

    def _without_cache(self, model: LanguageModel) -> States:
        """The plain path reads each whole row again, moved left so that padding comes last."""
        width = self._ids.shape[1]
        lengths = self._mask.sum(-1)
        columns = torch.arange(width, device=model.device) - lengths[:, None]
        ids = self._ids.gather(1, columns % width)
        states = model.decode(ids, torch.ones_like(ids), self._encoded, use_cache=False)
        return states[torch.arange(len(ids), device=model.device), lengths - 1]
