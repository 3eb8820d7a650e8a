"""A streaming chat server. Each request calls `generate()` in its own thread, and on a GPU the calls share steps.

It needs fastapi and uvicorn. Start it with `python chat_server.py`, and then send it a chat:

    curl -N 127.0.0.1:8000/chat --json '{"messages": [{"role": "user", "content": "Name ten fruits."}]}'
"""

import argparse
import logging
from threading import Thread

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.concurrency import iterate_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from transformers import AutoModelForCausalLM, AutoTokenizer, MaxLengthCriteria, TextIteratorStreamer

import hf_fastdecode as fd


class Message(BaseModel):
    role: str
    content: str


class Chat(BaseModel):
    messages: list[Message] = Field(min_length=1)
    max_new_tokens: int = Field(256, ge=1, le=2048)
    temperature: float = Field(0.0, ge=0, le=2)  # 0 is greedy


def create_app(model, tokenizer):
    app = FastAPI()

    def generate(streamer, **keywords):
        try:
            model.generate(streamer=streamer, **keywords)
        except Exception:  # A call that raises does not end its streamer, so the response would wait for ever.
            logging.exception("generate() failed")
            streamer.on_finalized_text("\n[The reply failed.]", stream_end=True)

    async def reply(inputs, chat):
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
        limit = MaxLengthCriteria(inputs["input_ids"].shape[1] + chat.max_new_tokens)
        settings = {"max_new_tokens": chat.max_new_tokens, "stopping_criteria": [limit], "do_sample": False}
        if chat.temperature:
            settings |= {"do_sample": True, "temperature": chat.temperature}
        Thread(target=generate, args=[streamer], kwargs={**inputs, **settings}).start()
        try:
            async for text in iterate_in_threadpool(streamer):
                yield text
        finally:
            limit.max_length = 0  # If the client has disconnected, this stops the call.

    @app.post("/chat")
    def respond(chat: Chat):
        messages = [each.model_dump() for each in chat.messages]
        inputs = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        return StreamingResponse(reply(inputs.to(model.device), chat), media_type="text/plain")

    return app


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    options = parser.parse_args()
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    model = fd.patch(AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype).to(device))
    for settings in ({"do_sample": False}, {"do_sample": True, "temperature": 0.7}):
        fd.warm_up(model, **settings)  # so that no request waits for a compile or a capture
    uvicorn.run(create_app(model, AutoTokenizer.from_pretrained(options.model)), host="127.0.0.1", port=options.port)
