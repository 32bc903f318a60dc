"""Finding how a chat template ends a turn, and how it sets reasoning apart."""

import re
from collections.abc import Collection, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from onetrunk.core.types import Row
from onetrunk.data.tokens.chat_template import (
    ANSWER,
    CALL,
    QUESTION,
    RESULT,
    WITH_TOOL,
    ChatTemplate,
    mark,
)
from onetrunk.data.tokens.conversation import Conversation

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_PIECE = re.compile(f"{TAG.pattern}|.", re.DOTALL)


def find_markers(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """Find the special tokens, and the added ones that look like tags."""
    return {
        index: token.content
        for index, token in tokenizer.added_tokens_decoder.items()
        if token.content.strip() and (token.special or TAG.fullmatch(token.content))
    }


def shared_start(one: str, other: str) -> str:
    """Return the opening that two texts share, without the first half of a tag."""
    size = len(commonprefix([one, other]))  # noqa: RUF071 (not paths)
    for text in (one, other):
        for tag in TAG.finditer(text, max(size - 64, 0), size + 64):
            if tag.start() < size < tag.end():
                return one[: tag.start()]
    return one[:size]


class TurnEnd(NamedTuple):
    token: str  # that generation stops at; empty if the tokenizer has none
    missing: str | None = None  # what a finished turn lacks up to the token. None: it has it.
    in_history: str = ""  # the token that stands for it in an earlier turn

    def close(self, turn: str) -> str:
        """End a turn's text at the token, and drop what the template writes after that."""
        if self.missing is None and (at := turn.rfind(self.token)) >= 0:
            return turn[: at + len(self.token)]
        if self.missing and self.missing != self.token:
            return turn + self.missing
        return turn.rstrip().removesuffix(self.token) + self.token


class TurnEnds(NamedTuple):
    answer: TurnEnd
    call: TurnEnd

    def of(self, turn: Row) -> TurnEnd:
        return self.call if turn.get("tool_calls") else self.answer


def find_turn_ends(
    template: ChatTemplate, variables: Mapping[str, Any], declared: Collection[int]
) -> TurnEnds:
    """Find the tokens that close an answer and a tool call. `declared` are the model's stops."""
    tokenizer = template.tokenizer
    added = find_markers(tokenizer)
    if tokenizer.unk_token_id not in declared:  # GPT-2's unk is its EOS
        added.pop(tokenizer.unk_token_id, None)
    stops = {added[index] for index in declared if index in added}

    def tokens_in(text: str) -> list[str]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        return [added[index] for index in ids if index in added]

    def after(name: str, *turns: Row, **more: Any) -> str:
        text = template.try_render(Conversation([QUESTION, *turns], {**variables, **more}))
        return text.partition(mark(name))[2].partition("Zq")[0]

    def next_speaker(last: str, earlier: str) -> TurnEnd:
        """End a turn that has no token of its own, at the next role's if the model stops there."""
        rest = earlier[len(shared_start(last, earlier)) :]
        for token in tokens_in(rest)[:1]:
            if token in stops and token in rest:
                return TurnEnd(token, rest[: rest.index(token) + len(token)])
        return TurnEnd(tokenizer.eos_token or "", "")

    last, earlier = after("answer", ANSWER), after("answer", ANSWER, QUESTION)
    # What only the last turn has closes the chat, unless it replaces the turn's own end.
    if closing := tokens_in(shared_start(last, earlier)) or tokens_in(last):
        alone = Conversation([QUESTION], variables)
        if (text := template.try_render(alone)) == template.try_render(alone, "cued"):
            # It always opens another turn, with the token that also opens the first.
            opener = min(closing, key=lambda token: (text + token).index(token))
            closing = closing[: closing.index(opener)] or closing[:1]
        token = next((token for token in closing if token in stops), closing[-1])
        answer = TurnEnd(token, None, next(iter(tokens_in(earlier)), ""))
    else:
        answer = next_speaker(last, earlier)

    last = after("argument", CALL, **WITH_TOOL)
    if not last or (answer.missing is None and answer.token in last):
        return TurnEnds(answer, answer)
    if answer.missing is None and (closing := tokens_in(last)):
        # A token that closes each of several calls does not end the turn.
        second = {"id": "call00002", "function": {"name": "other", "arguments": {"key": "value"}}}
        twice = after("argument", CALL | {"tool_calls": [*CALL["tool_calls"], second]}, **WITH_TOOL)
        return TurnEnds(answer, answer if twice.count(closing[-1]) > 1 else TurnEnd(closing[-1]))
    return TurnEnds(answer, next_speaker(last, after("argument", CALL, RESULT, **WITH_TOOL)))


class ThoughtTags(NamedTuple):
    """What stands before and after reasoning, each with the whitespace that goes with it."""

    opening: str
    closing: str

    @property
    def bare(self) -> tuple[str, str]:
        return self.opening.strip(), self.closing.strip()

    def split(self, content: str) -> tuple[str, str]:
        """Split content into its thought block, if it has one, and the answer after that."""
        _, closing, after = content.partition(self.bare[1])
        answer = after.lstrip("\n") if closing else content
        return content[: len(content) - len(answer)], answer

    def inside(self, block: str) -> str:
        opening, closing = self.bare
        return block.strip().removeprefix(opening).removesuffix(closing).strip()

    def around(self, reasoning: str) -> str:
        return self.opening + reasoning.strip() + self.closing

    def is_open(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.bare[0])

    def is_closed(self, prompt: str) -> bool:
        """Tell whether a prompt ends in an empty block, or in `</think>` alone."""
        before, closing, after = prompt.rpartition(self.bare[1])
        return bool(closing) and not after.strip() and (self == _THINK or self.is_open(before))

    def without_opening(self, text: str) -> str:
        return re.sub(rf"\A\s*{re.escape(self.bare[0])}\n*", "", text)

    def without_empty_block(self, text: str) -> str:
        opening, closing = map(re.escape, self.bare)
        return re.sub(rf"\A\s*({opening})?\s*{closing}\n*", "", text)


_THINK = ThoughtTags("<think>\n", "\n</think>\n\n")


def find_thought_tags(template: ChatTemplate) -> ThoughtTags | None:
    """Find the tags from what reasoning adds to a turn, unless they are the usual ones."""
    source = str(template.tokenizer.chat_template)
    if "<think>" in source or "</think>" in source:
        return _THINK
    for turn in (ANSWER, CALL):
        without, whole = (
            _PIECE.findall(template.try_render(Conversation([QUESTION, turn | more])))
            for more in ({}, {"reasoning_content": mark("thought")})
        )
        start = len(commonprefix([without, whole]))  # noqa: RUF071 (not paths)
        added = "".join(whole[start : start + len(whole) - len(without)])
        opening, found, closing = added.partition(mark("thought"))
        if found and TAG.search(opening) and TAG.search(closing):
            return ThoughtTags(opening, closing)
    return None
