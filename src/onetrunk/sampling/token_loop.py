"""Drawing responses one token at a time."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import inf

from torch import Tensor

from onetrunk.core.ops.batching import coordinates, length_mask
from onetrunk.core.ops.graphs import CudaGraph, StepFunction
from onetrunk.core.ops.logprobs import apply_temperature, entropy_of
from onetrunk.core.ops.randomness import draw
from onetrunk.core.ops.transfer import on_device
from onetrunk.core.types import AllowedSets, FrozenStates, Ids, Mask
from onetrunk.engine import ranks
from onetrunk.engine.policy import Policy
from onetrunk.model.kv_cache.decoding import Decoding
from onetrunk.model.kv_cache.slots import Wave, plan_waves
from onetrunk.model.network.passes import DecodePass, Prediction, PrefillPass
from onetrunk.sampling.base import Generations, PolicyCache, Request, Response
from onetrunk.sampling.restrictions import Restrictions
from onetrunk.sampling.stops import ResponseReader

# With graphs: the tokens between two reads by the host, and the idle slots that repay a new graph.
_STRIDE, _WORTH_LEAVING = 8, 16


class DrawBuffer:
    """Holds the draws on the device. The host reads the tokens to learn which rows have ended."""

    def __init__(self, num_rows: int, length: int, has_ended: Callable[[Ids], bool]) -> None:
        self.responses: list[Ids] = [[] for _ in range(num_rows)]
        self.finished = [False] * num_rows
        self._columns: dict[str, Tensor] = {}
        self._shape = (num_rows + 1, length)  # idle slots write to the last row
        self._limits = [length] * num_rows
        self._has_ended = has_ended

    @property
    def is_empty(self) -> bool:
        return not self._columns

    def write(self, rows: Tensor, positions: Tensor, outputs: dict[str, Tensor]) -> None:
        for name, values in outputs.items():
            if name not in self._columns:
                self._columns[name] = values.new_zeros(*self._shape, *values.shape[1:])
            self._columns[name][rows, positions] = values

    def read(self, rows: list[int], count: int) -> None:
        """Append the next `count` tokens to these rows' responses, up to a stop."""
        tokens, responses = self._columns["tokens"], [self.responses[row] for row in rows]
        new = [range(len(response), len(response) + count) for response in responses]
        places, positions = coordinates(new, tokens.device)
        drawn = tokens[on_device(rows, tokens.device)[places], positions].view(-1, count).tolist()
        for row, response, own in zip(rows, responses, drawn, strict=True):
            for token in own:
                if not self.is_over(row):
                    response.append(token)
                    self.finished[row] = self._has_ended(response)

    def is_over(self, row: int) -> bool:
        return self.finished[row] or len(self.responses[row]) == self._limits[row]

    def restart(self, row: int, limit: int) -> None:
        self.responses[row], self.finished[row], self._limits[row] = [], False, limit

    def get_response(self, row: int) -> Response:
        ids = self.responses[row]
        return Response(
            ids, self._columns["logprobs"][row, : len(ids)].tolist(), self.finished[row]
        )

    def columns(self, mask: Mask) -> dict[str, Tensor]:
        """Return the recorded tensors, with zeros after each response's end."""
        columns = {name: column[:-1, : mask.shape[1]] for name, column in self._columns.items()}
        for column in columns.values():
            column.masked_fill_(~mask.view(*mask.shape, *[1] * (column.ndim - 2)), 0)
        return columns


class TokenLoop:
    """Draws a response to each request. Its key decides it, however the requests are batched."""

    def __init__(
        self,
        policy: Policy,
        reader: ResponseReader,
        restrictions: Restrictions,
        requests: Sequence[Request],
    ) -> None:
        self._policy = policy
        self._config = reader.config
        self._restrictions = restrictions
        self._codec = restrictions.codec
        self._graphs = restrictions.is_static
        self._prompts = [request.prompt for request in requests]
        self._keys = on_device([*(request.key for request in requests), 0], policy.device)
        self._draws = DrawBuffer(len(requests), self._config.max_new_tokens, reader.has_ended)
        self._frozen: dict[int, FrozenStates] = {}

    def run(self, sharers: int) -> Generations:
        """Sample, with a cache that holds a prompt once for up to `sharers` rows."""
        policy, prompts, draws = self._policy, self._prompts, self._draws
        plan, new_tokens = policy.plan, self._config.max_new_tokens
        refills = policy.fast_paths.get("continuous_batching", False)
        for wave in plan_waves(prompts, new_tokens, plan.sampling_tokens, sharers, refills):
            self._sample_wave(self._start_decoding(wave, plan.cache_frozen))

        columns = draws.columns(length_mask(list(map(len, draws.responses)), policy.device))
        every = range(len(prompts))
        cache = PolicyCache(
            columns["unrestricted"],
            columns["entropy"],
            columns.get("values"),
            AllowedSets(columns["allowed"], list(every), self._codec) if self._codec else None,
            [self._frozen[row] for row in every],
        )
        return Generations(draws.responses, draws.finished, columns["logprobs"], cache=cache)

    def _start_decoding(self, wave: Wave, record: bool) -> Decoding:
        new_tokens, is_masked = self._config.max_new_tokens, self._restrictions.mask is not None
        return self._policy.start_decoding(
            self._prompts, wave, new_tokens, is_masked, record, self._graphs
        )

    def _has_rows(self, decoding: Decoding) -> bool:
        return bool(decoding.slots.waiting or decoding.slots.live)

    def _sample_wave(self, decoding: Decoding) -> None:
        draw_token: StepFunction = partial(self._draw, decoding)
        next_token = draw_token
        recorded: Hashable = None
        while self._has_rows(decoding):
            if decoding.slots.can_seat:
                self._policy.engine.forward(PrefillPass(decoding))
            if self._should_drop_idle(decoding):
                decoding.drop_idle()
            steps = min(_STRIDE if self._graphs else 1, decoding.steps_left)
            shapes = decoding.prepare(steps)
            if self._graphs:
                ranks.world.pulse.count_pass()  # a replay does not go through the engine
                if shapes != recorded:
                    next_token, recorded = CudaGraph(draw_token, self._policy.device), shapes
            for _ in range(steps):
                # If the very first runs out of memory, the plan is at fault and not the graph.
                (draw_token if self._draws.is_empty else next_token)()
            self._release_ended(decoding, steps)

    def _should_drop_idle(self, decoding: Decoding) -> bool:
        slots = decoding.slots.rows
        if not self._graphs:
            return None in slots
        is_sparse = slots.count(None) >= max(_WORTH_LEAVING, len(slots) / 2)
        shortest = min(len(self._draws.responses[row]) for row in decoding.slots.live.values())
        goes_on = self._config.max_new_tokens - shortest > _STRIDE
        return is_sparse and goes_on and not decoding.slots.waiting

    def _release_ended(self, decoding: Decoding, steps: int) -> None:
        draws, live = self._draws, decoding.slots.live
        draws.read(list(live.values()), steps)
        lengths = {at: len(draws.responses[row]) for at, row in live.items() if draws.is_over(row)}
        if lengths:
            self._release(decoding, lengths)

    def _release(self, decoding: Decoding, lengths: Mapping[int, int]) -> None:
        self._frozen |= decoding.release(lengths)

    def _draw(self, decoding: Decoding) -> None:
        prediction = self._policy.engine.decode(DecodePass(decoding, self._config.guidance))
        outputs = self._choose(prediction, self._keys[decoding.rows], decoding.positions)
        self._draws.write(decoding.rows, decoding.positions, outputs)
        decoding.append(outputs["tokens"])

    def _choose(self, prediction: Prediction, keys: Tensor, positions: Tensor) -> dict[str, Tensor]:
        outputs = {} if prediction.values is None else {"values": prediction.values}
        temperature = self._config.temperature
        logits = apply_temperature(prediction.logits, temperature or 1.0)
        logprobs = unrestricted = logits.log_softmax(-1)
        if self._codec is not None:
            logprobs = self._restrictions(logprobs, prediction.mask_logits, positions[:, None])
            outputs["allowed"] = self._codec.pack(logprobs > -inf)
            logprobs = logprobs.log_softmax(-1)
        probabilities = logprobs.exp()
        tokens = draw(probabilities, keys, positions) if temperature else logprobs.argmax(-1)
        outputs["logprobs"] = logprobs.gather(1, tokens[:, None])[:, 0]
        outputs["unrestricted"] = unrestricted.gather(1, tokens[:, None])[:, 0]
        outputs["entropy"] = entropy_of(probabilities, logprobs)
        return outputs | {"tokens": tokens}
