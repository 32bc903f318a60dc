"""The one place where a conversation becomes text and ids: as a prompt, a reply or a whole.

A reply is what the model would have to generate after the generation prompt, through the end of
its turn. Templates often write a finished turn otherwise, so the two are reconciled here.
"""

import json
from collections.abc import Callable, Collection, Iterator
from functools import cached_property

from onetrunk.core.errors import UsageError
from onetrunk.core.types import Ids, Messages, Row
from onetrunk.data.columns.chats import message
from onetrunk.data.columns.messages import (
    as_plain_text,
    calls_of,
    is_imitated,
    is_more_than_text,
    parse_json,
    reasoning_of,
    says_anything,
    without_reasoning,
)
from onetrunk.data.config import TextFormat
from onetrunk.data.tokens.chat_template import (
    ANSWER,
    QUESTION,
    WITH_TOOL,
    ChatTemplate,
    Ending,
    mark,
)
from onetrunk.data.tokens.conversation import Conversation
from onetrunk.data.tokens.markers import (
    TAG,
    ThoughtTags,
    TurnEnds,
    find_thought_tags,
    find_turn_ends,
    shared_start,
)
from onetrunk.data.tokens.omissions import REMEDY, Omissions
from onetrunk.data.tokens.rendering import abridge
from onetrunk.data.tokens.tokenise import BatchTokenizer

Reply = str | Row  # text continues an assistant's open turn, and a message is a turn of its own

_SEAM = 128  # characters of a prompt that decide how the text after it is split into tokens


class ChatWriter:
    def __init__(
        self, form: TextFormat, tokens: BatchTokenizer, stops: Collection[int] = ()
    ) -> None:
        """`stops` are the ids that the model declares as ends, beside the tokenizer's EOS."""
        self._form = form
        self._tokens = tokens
        self._tokenizer = tokenizer = tokens.tokenizer
        self._template = ChatTemplate(tokenizer, form.date)
        self._stops = {*stops, *[tokenizer.eos_token_id] * (tokenizer.eos_token is not None)}
        self._ends: dict[str, TurnEnds] = {}

    def open(self, row: Row, messages: Messages) -> Conversation:
        return Conversation.of_row(row, messages, self._form)

    def shorten(self, chat: Conversation, fits: Callable[[Conversation], bool]) -> Conversation:
        return chat if fits(chat) else chat.without_oldest(fits)

    def replies(self, chat: Conversation) -> Iterator[tuple[int, Reply]]:
        """Yield the turns to learn, each with its index."""
        roles = [turn["role"] for turn in chat.messages]
        first_question = roles.index("user") if "user" in roles else 0
        for at, turn in enumerate(chat.messages):
            if not (is_imitated(turn) and at and says_anything(turn)):
                continue
            before = chat.holding(chat.messages[:at])
            if at > first_question or self._can_prompt(before):  # not every greeting has a prompt
                yield at, turn

    def as_reply(self, turn: Row) -> str | Messages:
        return [turn]

    def write_prompt(self, chat: Conversation, new_turn: bool = False) -> str:
        """Write a prompt. Unless `new_turn` is set, a closing reply is left open."""
        return self._template.render(chat, _ending(chat, new_turn))

    def check_prompt(self, chat: Conversation, new_turn: bool = False) -> None:
        self._omissions.require_none(chat, _ending(chat, new_turn))
        self.require_tools(chat)

    def check_whole(self, chat: Conversation) -> None:
        self._omissions.require_none(chat, "finished")

    def require_tools(self, chat: Conversation) -> None:
        if "tools" in chat.variables and not self._reads_tools:
            raise UsageError(f"the chat template leaves out the row's 'tools'. {REMEDY}")

    def encode_reply(self, chat: Conversation, reply: Reply) -> Ids:
        """Encode what follows the chat's prompt, through the end of the turn."""
        prompt = self.write_prompt(chat, new_turn=not isinstance(reply, str))
        return self.encode_after(prompt, self._write_reply(chat, prompt, reply))

    def encode_after(self, before: str, text: str) -> Ids:
        """Encode part of a response as it reads after `before`, unless a token would span both."""
        text = abridge(text, self._form.max_completion_tokens, self._tokenizer)
        seam = self._tokens.bare_ids(before[-_SEAM:])
        ids = self._tokens.bare_ids(before[-_SEAM:] + text)
        return ids[len(seam) :] if ids[: len(seam)] == seam else self._tokens.following_ids(text)

    def write_target(self, chat: Conversation, reply: Reply) -> str:
        """Write a reply for a decoder of its own, which has no use for the template's end."""
        if isinstance(reply, str) or not is_more_than_text([reply]):
            return reply if isinstance(reply, str) else reply["content"]
        return self.write_unended(chat, reply).strip()

    def write_unended(self, chat: Conversation, turn: Row) -> str:
        """Write a turn as the model would generate it, up to the token that ends it."""
        text = self._write_reply(chat, self.write_prompt(chat, new_turn=True), turn)
        return text.removesuffix(self.find_ends(chat).of(turn).token)

    def write_between(self, chat: Conversation, at: int) -> str:
        """Write what lies between the end of the reply at an index and the chat's next reply."""
        turn, turns = chat.messages[at], list(chat.messages)
        turns[at] = without_reasoning(turn) | {"content": mark("reply")}
        _, found, text = self.write_prompt(chat.holding(turns), True).partition(mark("reply"))
        end = self.find_ends(chat).of(turn)
        for token in (end.token, end.in_history) if found else ():
            if token and token in text:
                return text.partition(token)[2]
        if not found or turn.get("tool_calls"):
            raise UsageError(
                f"the chat template rewrites message {at + 1} when another follows, so this "
                "response cannot be one sequence. End both sides at their first reply."
            )
        return text

    def write_whole(self, chat: Conversation) -> str:
        """Write a finished chat for a classifier, with the last turn's reasoning in it."""
        *before, last = chat.messages
        self.check_whole(chat)
        if not self._has_reasoning(last) or self._omissions.keeps_reasoning(chat):
            return self._template.render(chat)
        content = "".join(self._split_thought(last))
        stand_in = without_reasoning(last) | {"content": mark("reply")}
        text = self._template.render(chat.holding([*before, stand_in]))
        head, _, tail = text.partition(mark("reply"))
        assert self.tags is not None
        opening, closing = self.tags.bare
        if self.tags.is_closed(head):  # an empty block, whose place the reasoning takes
            head = head.rstrip().removesuffix(closing).rstrip().removesuffix(opening)
        return head + content + tail

    def write_lines(self, chat: Conversation) -> list[str]:
        """Write the tools and each turn as plain text, for a classifier without a template."""
        tools = [json.dumps(tool, ensure_ascii=False) for tool in chat.variables.get("tools", ())]
        return tools + [as_plain_text([turn]) for turn in chat.messages]

    def is_written_out(self, text: str) -> bool:
        """Tell whether a text prompt has been through this template already."""
        return bool(self._cue) and self._cue in text

    @property
    def end_of_turn_ids(self) -> Ids:
        chat = self.open({}, [QUESTION])
        tokens = dict.fromkeys(end.token for end in self.find_ends(chat) if end.token)
        return [self._tokens.bare_ids(token)[-1] for token in tokens]

    def _write_reply(self, chat: Conversation, prompt: str, reply: Reply) -> str:
        if isinstance(reply, str) and chat.ends_in_reply:
            whole = self._template.render(chat.answered(reply))
            text = whole[len(prompt) :] if whole.startswith(prompt) else reply
            return self.find_ends(chat).answer.close(text)
        turn = message("assistant", reply) if isinstance(reply, str) else reply
        text = self._write_turn(chat, prompt, turn)
        for call in calls_of(turn):
            arguments = parse_json(given := call["function"]["arguments"])
            if not isinstance(arguments, dict) and str(given) not in text:
                raise UsageError(
                    f"a call's arguments should be a JSON object; found {given!r:.80}."
                )
        return self.find_ends(chat).of(turn).close(text)

    def _write_turn(self, chat: Conversation, prompt: str, turn: Row) -> str:
        """Write a turn so that the prompt and it hold one thought block, with all the reasoning."""
        tags, has_reasoning = self.tags, self._has_reasoning(turn)
        if has_reasoning and tags and tags.is_closed(prompt):
            block, answer = self._split_thought(turn)
            if tags.inside(block):
                raise UsageError(
                    "this reply has reasoning, and the generation prompt closes the thought block. "
                    "Turn thinking on in data.chat_template_kwargs, as with `enable_thinking: "
                    "true`, or remove the reasoning."
                )
            turn, has_reasoning = turn | {"content": answer}, False
        if has_reasoning and not self._omissions.keeps_reasoning(chat.followed_by(turn)):
            return self._write_own_thought(chat, prompt, turn)
        text = self._after_cue(chat, prompt, turn)
        if tags is None:
            return text
        opening, closing = tags.bare
        if tags.is_closed(prompt):
            return tags.without_empty_block(text)
        is_open = tags.is_open(prompt)
        text = tags.without_opening(text) if is_open else text
        counts = {opening: text.count(opening) + is_open, closing: text.count(closing)}
        is_doubled = any(n > max(turn["content"].count(tag), 1) for tag, n in counts.items())
        if is_doubled and tags.split(turn["content"])[0]:
            return self._write_own_thought(chat, prompt, turn)
        return tags.closing.lstrip() + text if is_open and closing not in text else text

    def _write_own_thought(self, chat: Conversation, prompt: str, turn: Row) -> str:
        """Write reasoning that the template cuts, or that it reads only from a field."""
        block, answer = self._split_thought(turn)
        tags, bare = self.tags, without_reasoning(turn) | {"content": answer}
        assert tags is not None
        in_field = bare | {"reasoning_content": tags.inside(block)}
        if reasoning_of(in_field) and self._omissions.keeps_reasoning(chat.followed_by(in_field)):
            text = self._after_cue(chat, prompt, in_field)
            return tags.without_opening(text) if tags.is_open(prompt) else text
        text = tags.without_empty_block(self._after_cue(chat, prompt, bare))
        if tags.is_open(prompt):
            return tags.without_opening(block) + text
        return block + text

    def _after_cue(self, chat: Conversation, prompt: str, turn: Row) -> str:
        """Return what the template writes for a turn, less what the prompt has of it."""
        finished = chat.followed_by(turn)
        self._omissions.require_none(finished, "finished")
        whole = self._template.render(finished)
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        history = shared_start(prompt, self._template.try_render(chat))
        if not whole.startswith(history) and chat.messages != [QUESTION]:
            alone = chat.holding([QUESTION])  # earlier turns change when one follows them
            return self._after_cue(alone, self.write_prompt(alone), turn)
        # A reply may happen to begin as the prompt ends, so marks tell where the two part.
        cued = self._omissions.marked_text(chat, "cued")
        marked = self._omissions.marked_text(finished, "finished")
        unused = len(cued) - len(shared_start(cued, marked))
        start = min(len(shared_start(prompt, whole)), max(len(prompt) - unused, len(history)))
        return whole[start:]

    def _has_reasoning(self, turn: Row) -> bool:
        return bool(reasoning_of(turn) or (self.tags and self.tags.split(turn["content"])[0]))

    def _split_thought(self, turn: Row) -> tuple[str, str]:
        """Return a turn's reasoning within its tags, and its answer."""
        if self.tags is None:
            raise UsageError(f"the chat template leaves out this reply's reasoning. {REMEDY}")
        block, answer = self.tags.split(turn["content"])
        reasoning = reasoning_of(turn)
        return self.tags.around(reasoning) if reasoning else block, answer

    def _can_prompt(self, chat: Conversation) -> bool:
        try:
            self._omissions.require_none(chat, "cued")
        except UsageError:
            return False
        return True

    def find_ends(self, chat: Conversation) -> TurnEnds:
        key = json.dumps(chat.options, default=str)
        if key not in self._ends:
            self._ends[key] = find_turn_ends(self._template, chat.options, self._stops)
        return self._ends[key]

    @cached_property
    def tags(self) -> ThoughtTags | None:
        return find_thought_tags(self._template)

    @cached_property
    def _omissions(self) -> Omissions:
        return Omissions(self._template, self.tags)

    @cached_property
    def _reads_tools(self) -> bool:
        with_tool, without = Conversation([QUESTION], WITH_TOOL), Conversation([QUESTION])
        return self._template.try_render(with_tool) != self._template.try_render(without)

    @cached_property
    def _cue(self) -> str:
        """What every chat has between a question and its answer, if that holds a tag."""
        texts = (
            self._template.try_render(Conversation([QUESTION]), "cued"),
            self._template.try_render(Conversation([QUESTION, ANSWER])),
        )
        cue = shared_start(*texts).partition(QUESTION["content"])[2].strip()
        return cue if TAG.search(cue) else ""


def _ending(chat: Conversation, new_turn: bool) -> Ending:
    return "continued" if chat.ends_in_reply and not new_turn else "cued"
