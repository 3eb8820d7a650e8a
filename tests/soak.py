"""A minute of mixed calls from 32 threads, on Llama-3.2-1B with random weights. It needs a GPU.

`python -m tests.soak` prints, for each round, the graphs captured so far and the memory that is reserved.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import torch
import transformers as hf

import hf_fastdecode as fd
from hf_fastdecode.runner import graphs

CHAT = {"do_sample": True, "repetition_penalty": 1.1, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
KINDS = [
    {},
    CHAT,
    CHAT,
    CHAT | {"seed": 1},
    CHAT | {"stopping_criteria": [lambda ids, scores: ids[:, -1] == 9]},
    CHAT | {"return_dict_in_generate": True},
    {"num_beams": 4},
]


def main(seconds=60):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(vocab_size=128256, num_hidden_layers=16, tie_word_embeddings=True, **sizes)
    with torch.device("cuda"):
        model = fd.patch(hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval(), require_graph=True)

    def call(seed):
        choose = random.Random(seed)
        ids = torch.randint(10, 30000, (choose.choice([1, 1, 1, 2, 4]), choose.randint(5, 600))).cuda()
        model.generate(ids, max_new_tokens=choose.randint(1, 96), pad_token_id=1, **choose.choice(KINDS))
        return fd.last_run(model).most_calls

    with mock.patch.object(graphs, "Graph", side_effect=graphs.Graph) as capture, ThreadPoolExecutor(32) as pool:
        captures, start = 0, None
        while start is None or time.monotonic() - start < seconds:
            most = max(pool.map(call, range(256)))
            captures, start = captures + capture.call_count, start or time.monotonic()
            capture.reset_mock()
            reserved = torch.cuda.memory_reserved() / 2**20
            print(f"{time.monotonic() - start:4.0f} s: {captures} graphs, {reserved:.0f} MiB, {most} calls in a step")


if __name__ == "__main__":
    main()
