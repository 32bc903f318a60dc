"""A vLLM server that follows the policy: starting it, sending it weights, and letting it sleep."""

import asyncio
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import torch

from onetrunk.core.coroutines import call_interruptibly, gather, run_coroutine
from onetrunk.core.errors import TrainingError, UsageError
from onetrunk.engine import ranks
from onetrunk.engine.memory.hardware import release_unused
from onetrunk.engine.policy import Policy
from onetrunk.model.loading.generator import GeneratorSource
from onetrunk.model.loading.serving import Part, find_servable_rank, require_mergeable
from onetrunk.model.network.trunk import has_q_heads
from onetrunk.sampling.base import Result
from onetrunk.sampling.config import TOKEN_VARIABLE, GenerationConfig, SamplerConfig
from onetrunk.sampling.vllm.client import Client, ServerError
from onetrunk.sampling.vllm.flags import LORA_RANKS, list_flags, list_variables
from onetrunk.sampling.vllm.probe import Probe
from onetrunk.sampling.vllm.process import ServerProcess, find_python

_LEAST_TEMPERATURE, _HIGHEST_TEMPERATURE = 0.01, 2
_CHECKING_SECONDS = 10
_SECONDS_BETWEEN_TRIES = 0.2
_FLAGS_OF_A_GIVEN_SERVER = (
    "\nIt needs VLLM_SERVER_DEV_MODE=1, --logprobs-mode processed_logprobs and --generation-config "
    "vllm, has to have the run's model and precision, and has to see sampler.dir. For an adapter "
    "it also needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and --max-lora-rank."
)


def require_servable(source: GeneratorSource, generations: Iterable[GenerationConfig]) -> None:
    if not source.response_continues_prompt:
        raise UsageError("sampler.engine: vLLM does not serve encoder-decoder models. Use local.")
    if has_q_heads(source):
        raise UsageError("sampler.engine: vLLM cannot decode with ILQL's Q heads. Use local.")
    for temperature in filter(None, (own.temperature for own in generations)):
        if not _LEAST_TEMPERATURE <= temperature <= _HIGHEST_TEMPERATURE:
            raise UsageError(
                f"generation.temperature: vLLM takes {_LEAST_TEMPERATURE} to "
                f"{_HIGHEST_TEMPERATURE}."
            )


def check_server(config: SamplerConfig) -> None:
    """Find vLLM, or reach the server that is given, before any weights load."""
    if config.engine == "local":
        return
    if config.dir is not None and not Path(config.dir).is_dir():
        raise UsageError(f"sampler.dir: there is no folder {config.dir}.")
    if config.url is None:
        find_python(config)
        if (last := max(config.devices or [-1])) >= (present := torch.cuda.device_count()):
            raise UsageError(f"sampler.devices: there is no GPU {last} among the {present} here.")
        return
    client = Client(config.url, os.environ.get(TOKEN_VARIABLE), _CHECKING_SECONDS, 0)
    try:
        run_coroutine(client.list_models(), "sampling").result()
    except ServerError as error:
        raise UsageError(
            f"sampler.url: the server {error} If it has a key, put that in {TOKEN_VARIABLE}."
        ) from None


class Server:
    """Every process makes the same calls. It starts with the first sync, also after `close`."""

    def __init__(self, config: SamplerConfig, policy: Policy) -> None:
        self.probe = Probe(policy)
        self._config = config
        self._policy = policy
        self._lora_rank = _choose_lora_rank(config, policy)
        self._sleeps = policy.budget.forecast.peaks.shares_with_server
        self._folder: Path | None = None
        # The rest is the first process's.
        self._held = ExitStack()
        self._process: ServerProcess | None = None
        self._adapter: str | None = None  # the name of that which the server has
        self._running: set[Future[object]] = set()
        self._is_asleep = False
        weakref.finalize(self, self._held.close)

    def close(self) -> None:
        for work in list(self._running):
            work.cancel()
        if self._config.url and self._adapter:
            unloading = self._client.ask("/v1/unload_lora_adapter", {"lora_name": self._adapter})
            with suppress(ServerError, TimeoutError):
                run_coroutine(unloading, "sampling").result(_CHECKING_SECONDS)
        self._held.close()
        self._adapter = self._folder = self._process = None
        self._is_asleep = False

    def wait_until_idle(self) -> None:
        def wait() -> None:
            for work in list(self._running):
                self._wait_for(work)

        ranks.on_rank_zero(wait)

    def sync(self) -> None:
        """Send the policy's weights, and check that the server answers as the policy does."""
        self.wait_until_idle()
        try:
            if is_new := self._folder is None:
                self._launch()
            if not is_new or self._lora_rank or self._config.url:
                self._send_weights()
            self._check_weights()
        except BaseException:
            self.close()
            raise

    def _check_weights(self) -> None:
        probe = self.probe
        served = self._call(
            lambda: self._client.complete(probe.request, probe.limit, probe.settings)
        )
        own = probe.score(served)

        def compare() -> None:
            with self._explaining():
                probe.compare(served, own)

        ranks.on_rank_zero(compare)

    def submit(
        self, prepare: Callable[[Client], Iterable[Awaitable[Result]]]
    ) -> Callable[[], list[Result]]:
        """Start some work in the first process, and return a function that waits for it."""
        started: list[Future[list[Result]]] = []

        def begin() -> None:
            self._wait_for(run_coroutine(self._wake(), "sampling"))
            started.append(work := run_coroutine(gather(prepare(self._client)), "sampling"))
            self._running.add(work)  # type: ignore[arg-type]
            work.add_done_callback(self._running.discard)

        def finish() -> list[Result]:
            results = self._wait_for(started[0])
            if self._sleeps:
                # Level 1 keeps the weights on the host, so that no wake-up can find garbage.
                self._wait_for(run_coroutine(self._client.ask("/sleep?level=1", {}), "sampling"))
                self._is_asleep = True
            return results

        self._make_room()
        ranks.on_rank_zero(begin)
        return partial(ranks.on_rank_zero, finish)

    def _launch(self) -> None:
        def make_folder() -> Path:
            folder = Path(tempfile.mkdtemp(prefix="onetrunk-vllm-", dir=self._config.dir))
            self._held.callback(shutil.rmtree, folder, ignore_errors=True)
            if self._config.url and self._config.dir:  # the server may run under another account
                shutil.copymode(self._config.dir, folder)
            return folder

        self._folder = folder = ranks.on_rank_zero(make_folder)
        if self._config.url is None:
            self._policy.export(folder / "start", "base" if self._lora_rank else "merged")
            self._make_room()
        self._call(partial(self._connect, folder))
        ranks.on_rank_zero(partial(_remove_weights, folder / "start"))

    async def _connect(self, folder: Path) -> None:
        config, policy = self._config, self._policy
        url, token = config.url, os.environ.get(TOKEN_VARIABLE)
        if url is None:
            # Named from its folder, the model is the same to vLLM's compiler in every run.
            flags = [
                "--model",
                "start",
                *list_flags(config, policy, self._lora_rank, self.probe.length),
            ]
            process = ServerProcess(
                find_python(config), flags, list_variables(config, policy.device), folder
            )
            self._held.callback(process.stop)
            self._process, url, token = process, process.url, process.token
        self._client = client = Client(url, token, config.timeout, policy.source.vocabulary)
        deadline = asyncio.get_running_loop().time() + config.timeout
        while not client.model:
            try:
                client.model = (await client.list_models())[0]
            except ServerError:
                if self._process is None:
                    raise
                if self._process.has_ended:
                    raise ServerError("could not start.") from None
                if asyncio.get_running_loop().time() > deadline:
                    raise ServerError(f"did not start in {config.timeout:g} s.") from None
                await asyncio.sleep(_SECONDS_BETWEEN_TRIES)
        if config.url:
            await self.probe.check_mode(client)

    def _send_weights(self) -> None:
        assert self._folder is not None
        # A new name each time: vLLM caches by name, and reads an adapter that was replaced in
        # place from the disk for every token.
        place = self._folder / ranks.on_rank_zero(lambda: f"onetrunk-{secrets.token_hex(8)}")
        part: Part = "adapter" if self._lora_rank else "merged"
        self._policy.export(place, part)
        self._make_room()
        self._call(partial(self._load, place))

    async def _load(self, place: Path) -> None:
        client = self._client
        if self._lora_rank:
            await client.ask(
                "/v1/load_lora_adapter", {"lora_name": place.name, "lora_path": str(place)}
            )
            if old := self._adapter:
                await client.ask("/v1/unload_lora_adapter", {"lora_name": old})
                shutil.rmtree(place.with_name(old))
            client.model = self._adapter = place.name
            return
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(place)}}
        await client.ask("/collective_rpc", reload)
        shutil.rmtree(place)
        if self._process and self._policy.device.type == "cpu":
            await client.ask("/collective_rpc", {"method": "repack_heads"})
        if await client.ask("/reset_prefix_cache", {}) == {"success": False}:
            raise ServerError("keeps prompts that it read with the old weights, as it is in use.")

    def _make_room(self) -> None:
        if self._sleeps:
            release_unused(self._policy.device)

    async def _wake(self) -> None:
        if self._is_asleep:
            await self._client.ask("/wake_up", {})
            self._is_asleep = False

    def _call(self, work: Callable[[], Awaitable[Result]]) -> Result:
        async def awake() -> Result:
            await self._wake()
            return await work()

        return ranks.on_rank_zero(lambda: self._wait_for(run_coroutine(awake(), "sampling")))

    def _wait_for(self, work: Future[Result]) -> Result:
        try:
            with self._explaining():
                return call_interruptibly(work.result)
        finally:
            work.cancel()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except ServerError as error:
            more = self._process.describe_failure() if self._process else _FLAGS_OF_A_GIVEN_SERVER
            raise TrainingError(f"The vLLM server {error}{more}") from None


def _choose_lora_rank(config: SamplerConfig, policy: Policy) -> int | None:
    """Return the rank of an adapter that can travel alone, or None to send the whole model."""
    require_mergeable(policy.model)
    numerics = policy.numerics
    lacks_kernels = numerics.device.type == "cuda" and not numerics.is_mixed
    lacks_base = config.url and numerics.quantization
    if config.merge or lacks_kernels or lacks_base:
        return None
    return find_servable_rank(policy.model, LORA_RANKS[-1])


def _remove_weights(folder: Path) -> None:
    for file in folder.glob("*.safetensors"):
        file.unlink()
