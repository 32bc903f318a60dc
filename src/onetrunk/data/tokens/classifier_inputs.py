"""Prompt and completion as the one text that a classifier reads, in training and as a reward."""

from collections.abc import Callable
from functools import partial
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from onetrunk.core.template import Template
from onetrunk.core.types import Example, Ids, Messages, Row, Text
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens import rendering
from onetrunk.data.tokens.rendering import first_tokens, fit
from onetrunk.data.tokens.tokenise import BatchTokenizer, Notes, Request, require_encodable

PROMPT_CUT = "shortened the prompt in {} rows"

_PROMPT_SHARE = 4  # a long completion leaves the prompt a quarter of the context


class ClassifierEncoder:
    def __init__(self, form: TextFormat, tokenizer: PreTrainedTokenizerBase, context: int) -> None:
        self.tokenizer = tokenizer
        self.tokens = BatchTokenizer(tokenizer)
        self.template = Template(form.template or "{prompt}")
        self._form = form
        self._context = context
        self._closing_eos = [t for t in tokenizer.encode("a")[-1:] if t == tokenizer.eos_token_id]

    def ids(self, row: Row, completion: str, notes: Notes) -> Ids:
        form, tokenizer, context = self._form, self.tokenizer, self._context
        fields, encode = self._parts(row)
        whole_fields, whole_completion = fields, completion
        if (limit := form.max_completion_tokens) is not None:
            completion = first_tokens(require_encodable(completion), limit, tokenizer)
        if (limit := form.max_prompt_tokens) is not None:
            fields = fit(fields, partial(encode, ""), limit, form.truncation_side, tokenizer).fields
        ids = encode(completion, fields)
        if len(ids) > context:
            side = form.truncation_side
            reserve = len(encode("", [""] * len(fields))) + context // _PROMPT_SHARE
            least = fit(fields, partial(encode, ""), reserve, side, tokenizer).fields
            if len(encode(completion, least)) <= context:
                fields, ids = fit(fields, partial(encode, completion), context, side, tokenizer)
            else:
                cut = fit([completion], lambda c: encode(c[0], least), context, "end", tokenizer)
                fields, completion, ids = least, cut.fields[0], cut.ids
        if fields != whole_fields:
            notes.add(PROMPT_CUT)
        if completion != whole_completion:
            notes.add("shortened a completion in {} rows")
        return ids or [tokenizer.eos_token_id or 0]  # a model needs one position to read

    def _parts(self, row: Row) -> tuple[list[str], Callable[[str, list[str]], Ids]]:
        """Return the texts that may be shortened, and how to encode them with a completion."""
        prompt = row["prompt"]
        if not isinstance(prompt, str):
            if self.tokenizer.chat_template and self._form.template is None:
                return [turn["content"] for turn in prompt], partial(self._chat_ids, prompt)
            *before, opening = (turn["content"] for turn in rendering.append_answer(prompt, ""))
            row = {**row, "prompt": "".join(f"{text}\n" for text in before) + opening}
        return rendering.field_values(self.template, row), self._text_ids

    def _text(self, completion: str, fields: list[str]) -> str:
        prompt = rendering.fill_template(self.template, fields)
        return prompt + self.template.continuation(completion)

    def _text_ids(self, completion: str, fields: list[str]) -> Ids:
        return self.tokens.wrapped_ids(self._text(completion, fields))

    def _chat_ids(self, prompt: Messages, completion: str, contents: list[str]) -> Ids:
        chat = rendering.append_answer(rendering.with_contents(prompt, contents), completion)
        ids = self.tokens.bare_ids(rendering.chat_text(self.tokenizer, chat))
        # An encoder-decoder's score is read at an EOS, which its chat template may not write.
        return ids + [token for token in self._closing_eos if token not in ids]


class PairEncoder(ClassifierEncoder):
    """The chosen text, then the rejected one. Equal sides teach nothing, but count in a test."""

    def __init__(
        self,
        form: TextFormat,
        tokenizer: PreTrainedTokenizerBase,
        context: int,
        check_ids: Callable[[Ids], None],
        keep_ties: bool,
    ) -> None:
        super().__init__(form, tokenizer, context)
        self._check_ids = check_ids
        self._keeps_ties = keep_ties
        self._pad = tokenizer.pad_token_id

    @property
    def settings(self) -> object:
        return "parted pairs", self._form.format_keys(), self._context, self._keeps_ties, self._pad

    def content(self, row: Row) -> object:
        return [row.get(name) for name in ("prompt", "chosen", "rejected", *self.template.fields)]

    def foresee(self, row: Row) -> list[Request]:
        if not isinstance(row["prompt"], str):
            return []
        completions = [row["chosen"], row["rejected"]]
        if self._form.max_prompt_tokens is not None:
            completions.append("")  # the prompt is measured on its own
        fields = rendering.field_values(self.template, row)
        return [("wrapped", self._text(completion, fields)) for completion in completions]

    def encode(self, row: Row, notes: Notes) -> Example:
        chosen, rejected = (self.ids(row, row[side], notes) for side in ("chosen", "rejected"))
        if chosen == rejected and not self._keeps_ties:
            notes.add("dropped {} pairs whose sides read the same")
            return []
        shared = len(commonprefix([chosen, rejected]))  # noqa: RUF071 (not paths)
        while shared and chosen[shared - 1] == self._pad:  # no score is read at the pad id
            shared -= 1
        return [Text(ids[:shared], ids[shared:], []) for ids in (chosen, rejected)]

    def check(self, text: Text) -> None:
        self._check_ids(text.ids)
