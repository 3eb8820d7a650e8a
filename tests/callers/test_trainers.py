"""Trainers with their defaults, and `fd.patch()` as the only change."""

import pytest
import torch
import transformers as hf

import hf_fastdecode as fd

from ..forward.helpers import fresh
from ..helpers import ON_GPU
from ..models import tokenizer

trl = pytest.importorskip("trl")
pytestmark = [pytest.mark.usefixtures("hub_kernels"), pytest.mark.every_transformers]

TEXTS = ["the cat", "a dog sat", "why", "two birds"]
QUIET = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": not ON_GPU}


def dataset(columns):
    """Imported late, because `datasets` does not import beside transformers 4.57, where these tests are skipped."""
    return pytest.importorskip("datasets").Dataset.from_dict(columns)


def assert_replayed(runs, count):
    assert len(runs) == count
    assert all(each.cuda_graph and not any("eagerly" in reason for reason in each.reasons) for each in runs), runs[-1]


def train(tmp_path, kind="GRPO", lora=None, quantisation=None, **settings):
    """Returns the completions that were rewarded."""
    import peft

    seen = []

    def reward(completions, **_):
        seen.extend(completions)
        return [float(len(set(text))) for text in completions]

    fresh("qwen3").save_pretrained(tmp_path)
    sizes = {"max_steps": 3, "max_completion_length": 8, "learning_rate": 0.01}
    getattr(trl, f"{kind}Trainer")(
        model=str(tmp_path),
        reward_funcs=reward,
        args=getattr(trl, f"{kind}Config")(tmp_path / "run", **QUIET, **sizes, **settings),
        train_dataset=dataset({"prompt": TEXTS}),
        processing_class=tokenizer(),
        quantization_config=quantisation,
        peft_config=None if lora is None else peft.LoraConfig(task_type="CAUSAL_LM", **lora),
    ).train()
    return seen


@pytest.mark.parametrize(("kind", "lora"), [("GRPO", None), ("GRPO", {}), ("RLOO", None)], ids=["full", "lora", "rloo"])
def test_every_rollout_is_replayed_from_the_first_one_s_graphs(tmp_path, runs, captures, kind, lora):
    train(tmp_path, kind, lora)
    assert_replayed(runs, 3)
    assert len(captures) == 2  # a prefill and a step


def test_rollouts_that_speculate_are_stock_s(tmp_path, runs):
    settings = {"bf16": False, "repetition_penalty": 0.1}  # under which n-grams repeat
    ours = train(tmp_path, generation_kwargs={"speculate": True}, **settings)
    assert_replayed(runs, 3)
    assert all(each.accepted for each in runs)
    fd.unpatch()
    assert ours == train(tmp_path, **settings)


@pytest.mark.parametrize("lora", [None, {}], ids=["full", "lora"])
def test_in_float32_the_rollouts_are_stock_s_as_the_weights_change(tmp_path, runs, captures, lora):
    ours = train(tmp_path, lora=lora, bf16=False, beta=0.1)
    assert_replayed(runs, 3)
    fd.unpatch()
    assert ours == train(tmp_path, lora=lora, bf16=False, beta=0.1) and len(captures) == 2


def test_qlora(tmp_path, runs, captures):
    pytest.importorskip("bitsandbytes")
    config = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    train(tmp_path, lora={"target_modules": "all-linear"}, quantisation=config)
    assert_replayed(runs, 3)
    assert len(captures) == 2


def test_lora_dropout_is_named_with_a_remedy_that_works(tmp_path, runs, caplog):
    train(tmp_path, lora={"lora_dropout": 0.1})
    (warning,) = [each.getMessage() for each in caplog.records if each.name == "hf_fastdecode"]
    assert "lora_dropout" in warning and "`disable_dropout=True`" in warning
    runs.clear()
    train(tmp_path, lora={"lora_dropout": 0.1}, disable_dropout=True)
    assert_replayed(runs, 3)


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_a_model_generates_after_its_trainer_has_run(tmp_path, runs, kind):
    data = {"text": TEXTS} if kind == "SFT" else {"prompt": TEXTS, "chosen": TEXTS, "rejected": TEXTS[::-1]}
    fresh("llama").save_pretrained(tmp_path)
    trainer = getattr(trl, f"{kind}Trainer")(
        model=str(tmp_path),
        args=getattr(trl, f"{kind}Config")(tmp_path / "run", **QUIET, max_steps=1),
        train_dataset=dataset(data),
        processing_class=tokenizer(),
    )
    trainer.train()
    inputs = tokenizer()(TEXTS, padding=True, return_tensors="pt").to(trainer.model.device)
    trainer.model.eval().generate(**inputs, min_new_tokens=3, max_new_tokens=3)
    assert_replayed(runs, 1)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_seq2seq_trainer_predicts_with_generate(tmp_path, runs, name, bf16):
    words, model = tokenizer(), fresh(name)
    rows = [{**words(text), "labels": words(text[::-1]).input_ids} for text in TEXTS]
    settings = {"predict_with_generate": True, "generation_num_beams": 2, "generation_max_length": 9, "bf16": bf16}
    trainer = hf.Seq2SeqTrainer(
        model,
        hf.Seq2SeqTrainingArguments(tmp_path, **QUIET, **settings, per_device_eval_batch_size=2, max_steps=1),
        hf.DataCollatorForSeq2Seq(words, model),
        train_dataset=rows,
        processing_class=words,
    )
    trainer.train()
    ours = trainer.predict(rows).predictions
    assert_replayed(runs, 2)
    fd.unpatch()
    assert bf16 or torch.equal(torch.tensor(ours), torch.tensor(trainer.predict(rows).predictions))
