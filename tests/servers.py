"""Reward servers on loopback: onetrunk's own, and one that answers as it is told to."""

import json
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import torch
from transformers import AutoModelForSequenceClassification

import tiny
from onetrunk.cli.serve import listen
from onetrunk.cli.served_model import ServedModel
from onetrunk.scoring.server.app import server_for

HOST = "127.0.0.1"
PATIENCE = 120  # seconds, after which a test fails rather than hangs


def save_judge(folder, labels=("score",)):
    torch.manual_seed(0)
    config = tiny.config("gpt2", id2label=dict(enumerate(labels)))
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def lengths(samples):
    return [float(len(sample.completion)) for sample in samples]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def serving(score=lengths, *, columns=(), token=None, limit=2**20, port=0):
    """Yields the address."""
    server = server_for(score, list(columns), token, limit)
    with listen(HOST, port) as listener:
        thread = Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        try:
            yield f"http://{HOST}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def serving_model(entry, **options):
    model = ServedModel(entry, {})
    return serving(model, columns=model.columns, **options)


def port_of(url):
    return int(url.rpartition(":")[2])


@contextmanager
def scripted(*answers, health=b"{}"):
    """Yields the address and the requests for scores. The last answer repeats.

    An answer is (status, body, *headers), or a function that is given the handler.
    """
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.reply(200, health)

        def do_POST(self):
            self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            asked.append(self.body)
            answer = answers[min(len(asked), len(answers)) - 1]
            with suppress(ConnectionError):
                answer(self) if callable(answer) else self.reply(*answer)

        def reply(self, status, body, *headers):
            self.send_response(status)
            for header in (("Content-Length", len(body)), *headers):
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((HOST, 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://{HOST}:{server.server_port}", asked
        finally:
            server.shutdown()
