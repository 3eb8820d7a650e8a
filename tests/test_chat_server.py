"""Runs examples/chat_server.py on localhost, with a tiny model."""

import contextlib
import http.client
import json
import queue
import runpy
import socket
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import hf_fastdecode as fd
from hf_fastdecode.engine import sharing

from .helpers import DEVICE
from .models import build, tokenizer

pytest.importorskip("fastapi")
uvicorn = pytest.importorskip("uvicorn")

EXAMPLE = Path(__file__).parents[1] / "examples" / "chat_server.py"
TIMEOUT = 120  # seconds. On a GPU a call may have kernels to compile.


@pytest.fixture
def model(graphs):
    """It has no end id, so each reply runs to its limit."""
    return build("llama", eos_token_id=None)


@contextlib.contextmanager
def serving(generate):
    app = runpy.run_path(str(EXAMPLE))["create_app"](
        types.SimpleNamespace(generate=generate, device=DEVICE), tokenizer()
    )
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        port = listener.getsockname()[1]
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join(TIMEOUT)
    assert not thread.is_alive(), "a response is stuck"


def reporting(model):
    """The patched model's `generate`, and a queue that gets the `Run` of each call."""
    runs = queue.Queue()

    def generate(**keywords):
        fd.patch(model).generate(**keywords)
        runs.put(fd.last_run(model))

    return generate, runs


def chat_of(text):
    return [{"role": "user", "content": text}]


@contextlib.contextmanager
def response_to(port, text, **settings):
    body = json.dumps({"messages": chat_of(text), **settings})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=TIMEOUT)) as connection:
        connection.request("POST", "/chat", body, {"Content-Type": "application/json"})
        with connection.getresponse() as response:
            yield response


def reply_to(port, text, **settings):
    with response_to(port, text, **settings) as response:
        assert response.status == 200
        return response.read().decode()


def stock_reply(model, text, max_new_tokens):
    inputs = tokenizer().apply_chat_template(chat_of(text), return_dict=True, return_tensors="pt").to(DEVICE)
    ids = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return tokenizer().decode(ids[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def test_eight_requests_share_steps_and_get_stock_s_replies(model, monkeypatch):
    texts, limits = [f"Request {index} " + "is long " * index for index in range(8)], range(6, 30, 3)
    expected = [stock_reply(model, *each) for each in zip(texts, limits, strict=True)]
    barrier, join = threading.Barrier(8), sharing.Engine.join

    def join_and_wait(member):
        """No call takes a step before all have arrived, however slowly their threads start."""
        engine = join(member)
        barrier.wait(TIMEOUT)
        return engine

    monkeypatch.setattr(sharing.Engine, "join", join_and_wait)
    generate, runs = reporting(model)
    with serving(generate) as port, ThreadPoolExecutor(8) as clients:
        replies = list(clients.map(lambda text, limit: reply_to(port, text, max_new_tokens=limit), texts, limits))
    assert replies == expected and len(set(replies)) == 8
    assert [runs.get(timeout=TIMEOUT).most_calls for _ in texts] == [8] * 8


def test_a_client_that_disconnects_stops_its_call(model):
    generate, runs = reporting(model)
    with serving(generate) as port:
        with response_to(port, "Go on", max_new_tokens=2000, temperature=1.5) as response:
            assert response.read(1)
        assert runs.get(timeout=TIMEOUT).decode_tokens < 1999


def test_a_call_that_raises_ends_its_response(caplog):
    def generate(**keywords):
        raise RuntimeError("no memory")

    with serving(generate) as port:
        assert reply_to(port, "Hello") == "\n[The reply failed.]"
        with response_to(port, "Hello", max_new_tokens=0) as refused:
            assert refused.status == 422
    assert "no memory" in caplog.text
