"""A small server with vLLM's interface, on plain transformers. It can be told to misbehave."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from math import inf

import torch
from peft import PeftModel
from transformers import TopKLogitsWarper, TopPLogitsWarper

import plain


class FakeVllm:
    token = None
    has_ended = False

    def __init__(self, folder, flags=()):
        self.flags, self.calls = flags, []
        self.skipped = set()  # routes that answer and do nothing
        self.change = lambda choice: choice  # of each answer
        self.is_up = threading.Event()
        self.is_asleep = False
        self._models = {"policy": plain.load(folder)}
        self._base = plain.load(folder).state_dict(), self._models["policy"].config
        self._lock = threading.Lock()
        self._http = _Server(("127.0.0.1", 0), _Handler)
        self._http.fake = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.is_up.set()
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.has_ended = True
        self.is_up.set()
        self._http.shutdown()
        self._http.server_close()

    def describe_failure(self):
        return ""

    def sent_to(self, route):
        return [body for own, body in self.calls if own == route]

    def answer(self, route, body):
        self.is_up.wait()
        self.calls.append((route, body))
        with self._lock:
            if route == "/v1/models":
                return {"data": [{"id": name} for name in self._models]}
            if route == "/v1/completions":
                assert not self.is_asleep
                return {"choices": [self.change(self._complete(**body))]}
            if route == "/v1/load_lora_adapter":
                self._models[body["lora_name"]] = self._load_adapter(body["lora_path"], route)
            elif route == "/v1/unload_lora_adapter":
                del self._models[body["lora_name"]]
            elif body.get("method") == "reload_weights" and route not in self.skipped:
                self._models["policy"] = plain.load(body["kwargs"]["weights_path"])
            elif route.startswith(("/sleep", "/wake_up")):
                self.is_asleep = route != "/wake_up"
            return {"success": True}

    @torch.random.fork_rng([])  # a reward in this process may draw next
    def _load_adapter(self, folder, route):
        if route in self.skipped:
            return list(self._models.values())[-1]
        weights, config = self._base
        (base := type(self._models["policy"])(config)).load_state_dict(weights)
        return PeftModel.from_pretrained(base, folder, torch_device="cpu").eval()

    @torch.no_grad()
    def _complete(self, model, prompt, seed, max_tokens, temperature, top_k, top_p, **more):
        ids, logprobs, stops = [], [], more.get("stop_token_ids", [])
        generator, cache = torch.Generator().manual_seed(seed), None
        while len(ids) < max_tokens and not set(ids[-1:]) & set(stops):
            output = self._models[model](torch.tensor([ids[-1:] or prompt]), past_key_values=cache)
            logits, cache = (
                output.logits[:, -1].float() / (temperature or 1),
                output.past_key_values,
            )
            if len(ids) < more.get("min_tokens", 0):
                logits[:, stops] = -inf
            logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
            own = TopPLogitsWarper(top_p)(None, logits)[0].log_softmax(-1)
            drawn = own.exp().multinomial(1, generator=generator) if temperature else own.argmax()
            ids.append(drawn.item())
            logprobs.append(own[drawn].item())
        reason = "stop" if ids[-1] in stops else "length"
        return {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *_):
        """A client may have stopped waiting."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, answer = 200, self.server.fake.answer(self.path, json.loads(sent or "{}"))
        except Exception as error:
            status, answer = 500, {"error": repr(error)}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


def install(monkeypatch):
    """Have runs start this server in place of a process, and return the list of those started."""
    started = []

    def start(_python, flags, variables, folder):
        started.append(fake := FakeVllm(folder / flags[1], flags))
        fake.variables, fake.folder = variables, folder
        return fake

    monkeypatch.setattr("onetrunk.sampling.vllm.server.ServerProcess", start)
    monkeypatch.setattr("onetrunk.sampling.vllm.server.find_python", lambda _: None)
    return started
