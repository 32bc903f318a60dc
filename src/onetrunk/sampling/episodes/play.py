"""One episode: the policy and its environment take turns, and ids are only ever appended."""

from concurrent.futures import Future
from math import nan
from typing import NamedTuple

from onetrunk.core.types import Ending, Episode, Ids, Messages, Prompt, Row
from onetrunk.data.columns.chats import message
from onetrunk.data.tokens.turns import Reply, TurnWriter
from onetrunk.sampling.base import Draw, Request, Response
from onetrunk.sampling.episodes.environments import Broken, Environment, Kind, describe_error
from onetrunk.sampling.episodes.worker import Outcome
from onetrunk.sampling.stops import ResponseReader

_WORDS = (2**63, 2**64)  # keys are signed 64-bit integers


class Played(NamedTuple):
    """All of an episode after its prompt. Only `ids` has meaning at the inserted tokens."""

    ids: Ids
    logprobs: list[float]
    is_sampled: list[bool]
    episode: Episode


class Play:
    def __init__(
        self, prompt: Prompt, key: int, limit: int, writer: TurnWriter, reader: ResponseReader
    ) -> None:
        """`limit` is the most tokens that the episode may have, with its prompt."""
        self.fault: str | None = None
        self._prompt, self._key, self._limit = prompt, key, limit
        self._writer, self._reader = writer, reader
        self._environment: Environment | None = None
        self._keeps_environment = False  # after the episode, for the rewards
        self._reset: Future[Outcome] = Future()
        self._ids: Ids = []
        self._logprobs: list[float] = []
        self._is_sampled: list[bool] = []
        self._rewards: dict[int, float] = {}  # by the slot of each turn's last token
        self._messages: Messages = []
        self._turns = self._calls = self._errors = 0

    def reset(self, kind: Kind, seed: int, keeps_environment: bool) -> None:
        self._keeps_environment = keeps_environment and kind.make is not None
        try:
            self._environment = kind.borrow()
            self._reset = self._environment.start_reset(self._prompt.row, seed)
        except Broken as error:
            self.fault = str(error)

    async def __call__(self, draw: Draw) -> Played:
        ending: Ending = "broken"
        if self._environment is not None and self.fault is None:
            try:
                ending = await self._take_turns(self._environment, draw)
                if (reward := await self._environment.get_reward()) is not None:
                    self._earn(reward)
            except Broken as error:
                ending, self.fault = "broken", str(error)
        if (environment := self._environment) and (self.fault or not self._keeps_environment):
            environment.kind.give_back(environment, is_broken=self.fault is not None)
            self._environment = None
        if not self._ids:  # a token that nothing learns from, so that every row has a response
            self._append([0], [nan], True)
        earned = [self._rewards.get(slot, 0.0) for slot in range(len(self._ids))]
        row = self._prompt.row
        episode = Episode(
            self._prompt._replace(row=row | {"prompt": row.get("prompt", [message("user", "")])}),
            self._messages,
            ending,
            earned if self._rewards else None,
            self._turns,
            self._calls,
            self._errors,
            self.fault,
            self._environment,
        )
        return Played(self._ids, self._logprobs, self._is_sampled, episode)

    async def _take_turns(self, environment: Environment, draw: Draw) -> Ending:
        kind, row = environment.kind, self._prompt.row
        observation = await environment.finish_reset(self._reset)
        chat, opening = self._writer.open(row, kind.schemas, observation)
        if len(opening) >= self._limit:
            raise Broken(
                f"the prompt and the first observation have {len(opening)} tokens, which leaves no "
                f"room for a reply within the {self._limit} of environment.max_tokens"
            )
        self._prompt = Prompt(row | {"prompt": chat.messages} if observation else row, opening)
        while True:
            known = opening + self._ids
            room = min(self._reader.config.max_new_tokens, self._limit - len(known))
            key = (self._key + len(self._ids) + _WORDS[0]) % _WORDS[1] - _WORDS[0]
            turn = await draw(Request(known, key), room)
            text = self._reader.completion(turn.ids, [message("user", "")])
            reply = self._writer.read(chat, known, turn.ids, text)
            self._append(turn.ids, turn.logprobs, True)
            self._messages.append(reply.message)
            self._turns += 1
            if kind.is_text:  # an episode that never gets to `step` has earned nothing, and counts
                self._earn(0.0)

            answers, ending = await self._answer(environment, turn, reply, text)
            if answers:
                answers, inserted = self._writer.between(chat, reply.message, turn.ids, answers)
                self._messages += answers
            if ending is not None:
                return ending
            if len(opening) + len(self._ids) + len(inserted) >= self._limit:
                return "max_tokens"
            self._append(inserted, [0.0] * len(inserted), False)

    async def _answer(
        self, environment: Environment, turn: Response, reply: Reply, text: str
    ) -> tuple[Messages, Ending | None]:
        """Return what follows a reply, and why the episode ends there if it does."""
        kind, calls = environment.kind, reply.message.get("tool_calls", [])
        last: Ending | None = "max_turns" if self._turns == kind.config.max_turns else None
        if not (turn.finished or kind.is_text):
            return [], "max_tokens"
        if last and (calls or reply.fault):  # the model would not get to read their results
            return [], last
        if reply.fault:
            return self._refuse(reply), None
        if calls:
            return [await self._call(environment, call) for call in calls], None
        if not kind.is_text:
            return [], "answered"
        step = await environment.step(text)
        self._earn(step.reward)
        ending = "terminated" if step.terminated else "truncated" if step.truncated else last
        if ending and not step.observation:
            return [], ending
        return [message("user", step.observation)], ending

    async def _call(self, environment: Environment, call: Row) -> Row:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        self._calls += 1
        result, is_error = await environment.call_tool(name, arguments)
        self._errors += is_error
        return {"role": "tool", "name": name, "content": result}

    def _refuse(self, reply: Reply) -> Messages:
        self._calls, self._errors = self._calls + 1, self._errors + 1
        return [{"role": "tool", "name": "error", "content": describe_error(str(reply.fault))}]

    def _earn(self, reward: float) -> None:
        slot = len(self._ids) - 1
        self._rewards[slot] = self._rewards.get(slot, 0.0) + reward

    def _append(self, ids: Ids, logprobs: list[float], is_sampled: bool) -> None:
        self._ids += ids
        self._logprobs += logprobs
        self._is_sampled += [is_sampled] * len(ids)
