import json

import jsonschema
import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import assert_fast
from ..helpers import DEVICE
from ..models import run
from .helpers import constrained
from .schemas import SCHEMAS

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore:Rows? .* stopped short")]


@pytest.mark.slow
def test_every_finished_answer_of_smollm2_is_valid(graphs):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = fd.patch(hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE))
    chats = [[{"role": "user", "content": f"Write {each} as JSON."}] for each in SCHEMAS]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt", "return_dict": True}
    inputs = tokenizer.apply_chat_template(chats, **options).to(DEVICE)
    call = {"json_schema": list(SCHEMAS.values()), "tokenizer": tokenizer, "do_sample": True, "max_new_tokens": 64}
    output = run(model, **inputs, **call)[:, inputs["input_ids"].shape[1] :]
    assert_fast(model)
    answers = zip(output.tolist(), SCHEMAS.values(), strict=True)
    finished = [(ids, schema) for ids, schema in answers if tokenizer.eos_token_id in ids]
    print(f"{len(finished)} of {len(SCHEMAS)} finished")
    assert len(finished) >= 50
    for ids, schema in finished:
        answer = json.loads(tokenizer.decode(ids, skip_special_tokens=True))
        jsonschema.validate(answer, schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_t5_s_sentencepiece_gives_its_own_answer_where_that_is_allowed(graphs, mode):
    tokenizer = hf.AutoTokenizer.from_pretrained("google-t5/t5-small")
    model = hf.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small").to(DEVICE)
    texts = ["sst2 sentence: A wonderful film.", "sst2 sentence: Dull and bad.", "translate English to German: No."]
    inputs = tokenizer(texts, padding=True, return_tensors="pt").to(DEVICE)
    patterns = ["positive|negative"] * 2 + ["(Ja|Nein), für 3 Euro"]
    output = constrained(model, **inputs, **mode, regex=patterns, tokenizer=tokenizer)
    assert tokenizer.batch_decode(output, skip_special_tokens=True) == ["positive", "negative", "Nein, für 3 Euro"]
    with pytest.raises(ValueError, match=r"the tokenizer cannot spell '\{'"):
        run(model, **inputs, json_schema={"type": "object"}, tokenizer=tokenizer)
