"""Drawing the turns of episodes, which come whenever an environment has answered."""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import NamedTuple

from onetrunk.core.coroutines import call_interruptibly, gather, run_coroutine
from onetrunk.engine.policy import Policy
from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.model.kv_cache.prefill import Past
from onetrunk.model.kv_cache.slots import Wave, plan_waves
from onetrunk.sampling.base import Request, Response, Result, Script
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader
from onetrunk.sampling.token_loop import TokenLoop


class _Turn(NamedTuple):
    row: int
    request: Request
    limit: int
    answer: Future[Response]


class TurnLoop(TokenLoop):
    """Each script has a row. Between its turns the row gives up its slot, and keeps its cache."""

    def __init__(
        self, policy: Policy, reader: ResponseReader, restrictions: Restrictions, count: int
    ) -> None:
        super().__init__(policy, reader, restrictions, [Request([], 0)] * count)
        self._inbox: SimpleQueue[_Turn | None] = SimpleQueue()  # None: all scripts have ended
        self._answers: dict[int, Future[Response]] = {}
        self._pasts: dict[int, Past] = {}
        self._is_open = False

    def serve(self, scripts: Sequence[Script[Result]], longest: int) -> list[Result]:
        """Run the scripts on another thread, and sample for them until all have ended."""
        playing = run_coroutine(gather(map(self._play, range(len(scripts)), scripts)), "sampling")
        playing.add_done_callback(lambda _: self._inbox.put(None))
        try:
            if self._policy.fast_paths.get("continuous_batching"):
                self._serve_continuously(longest)
            else:
                self._serve_in_waves()
            return playing.result()
        finally:
            playing.cancel()

    async def _play(self, row: int, script: Script[Result]) -> Result:
        result = await script(partial(self._ask, row))
        self._pasts.pop(row, None)
        return result

    async def _ask(self, row: int, request: Request, limit: int) -> Response:
        turn = _Turn(row, request, limit, Future())
        turn.answer.set_running_or_notify_cancel()  # or it could be cancelled under the decoder
        self._inbox.put(turn)
        return await asyncio.wrap_future(turn.answer)

    def _serve_continuously(self, longest: int) -> None:
        slots = min(max(self._policy.plan.sampling_tokens // longest, 1), len(self._prompts))
        self._is_open = True
        self._sample_wave(self._start_decoding(Wave([], slots, longest=longest), record=False))

    def _serve_in_waves(self) -> None:
        """Where no row can join a running cache, read the turns that are ready from their start."""
        new_tokens = self._config.max_new_tokens
        while rows := self._receive(waits=True):
            prompts, budget = (
                [self._prompts[row] for row in rows],
                self._policy.plan.sampling_tokens,
            )
            for wave in plan_waves(prompts, new_tokens, budget, 1, False):
                own = wave._replace(rows=[rows[at] for at in wave.rows])
                self._sample_wave(self._start_decoding(own, record=False))

    def _has_rows(self, decoding: Decoding) -> bool:
        if self._is_open:
            rows = self._receive(waits=not super()._has_rows(decoding))
            decoding.add({row: self._pasts.pop(row, None) for row in rows})
        return super()._has_rows(decoding)

    def _receive(self, waits: bool) -> list[int]:
        """Set up the rows of the turns that have come, and return them."""
        turns = [call_interruptibly(self._inbox.get)] if waits else []
        while not self._inbox.empty():
            turns.append(self._inbox.get())
        if None in turns:
            self._inbox.put(None)
            return []
        for row, request, limit, answer in filter(None, turns):
            self._prompts[row], self._answers[row] = request.prompt, answer
            self._keys[row].fill_(request.key)
            self._draws.restart(row, limit)
        return [turn.row for turn in turns if turn]

    def _should_drop_idle(self, decoding: Decoding) -> bool:
        # Rows keep coming back, and each new batch size would need a new graph.
        return not (self._is_open and self._graphs) and super()._should_drop_idle(decoding)

    def _release(self, decoding: Decoding, lengths: Mapping[int, int]) -> None:
        policy, live = self._policy, decoding.slots.live
        # LongRoPE encodes the same tokens otherwise once their sequence is longer.
        for slot, length in lengths.items() if self._is_open and not policy.job.is_rescaled else ():
            held = sum(past.length for past in list(self._pasts.values()))
            if held < policy.plan.sampling_tokens and (past := decoding.copy_past(slot, length)):
                self._pasts[live[slot]] = past
        decoding.release(lengths)
        for row in map(live.__getitem__, lengths):
            self._answers.pop(row).set_result(self._draws.get_response(row))
