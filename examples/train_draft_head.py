"""Trains an EAGLE-3 draft head on a chat model's own output, and then drafts with it.

    python examples/train_draft_head.py [FOLDER [CONVERSATIONS [STEPS]]]

The model writes both the questions and the answers, so no data set is needed. The defaults take a few minutes on
a GPU. On a CPU they are tiny, and only show that it runs. The head is saved in FOLDER, if one is given.
"""

import math
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, LlamaConfig

import hf_fastdecode as fd

NAME, ON_GPU = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.cuda.is_available()
FOLDER = sys.argv[1] if sys.argv[1:] else None
CONVERSATIONS = int(sys.argv[2]) if sys.argv[2:] else 24576 if ON_GPU else 4
STEPS = int(sys.argv[3]) if sys.argv[3:] else 1500 if ON_GPU else 2
QUESTION, ANSWER, BATCH = (32, 192, 64) if ON_GPU else (6, 10, 2)  # tokens, tokens and conversations
DRAFTS, DRAFT_VOCABULARY, TEMPERATURE = 3, 16384, 0.7
OPENERS = "What|Why|How|How can I|Can you|Write|Write a story about|Tell me|Explain|Describe|Give me|I am|I want|Should"

torch.manual_seed(0)
device, dtype = ("cuda", torch.bfloat16) if ON_GPU else ("cpu", torch.float32)
tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
model = fd.patch(AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)).requires_grad_(False)


def chats(questions, **options):
    messages = [[{"role": "user", "content": each}] for each in questions]
    return tokenizer.apply_chat_template(messages, padding=True, return_tensors="pt", **options).to(device)


def converse(count):
    """For each of so many conversations its ids, and where its answer begins."""
    openers = (OPENERS.split("|") * count)[:count]
    begun = chats(openers, continue_final_message=True)
    rests = model.generate(**begun, do_sample=True, top_k=0, top_p=0.95, max_new_tokens=QUESTION)
    rests = tokenizer.batch_decode(rests[:, begun.input_ids.shape[1] :], skip_special_tokens=True)
    asked = chats([(a + b).split("\n")[0] for a, b in zip(openers, rests, strict=True)], add_generation_prompt=True)
    whole = model.generate(**asked, do_sample=True, temperature=TEMPERATURE, max_new_tokens=ANSWER).cpu()
    width = asked.input_ids.shape[1]
    for ids, start in zip(whole, asked.attention_mask.sum(1).tolist(), strict=True):
        yield ids[width - start : width + 1 + int((ids[width:] != tokenizer.eos_token_id).sum())], start


def batch_of(conversations):
    """Ids that are padded on the right, and a mask of the answers."""
    ids = torch.nn.utils.rnn.pad_sequence([each for each, _ in conversations], batch_first=True)
    places, spans = torch.arange(ids.shape[1]), torch.tensor([(start, len(each)) for each, start in conversations])
    return ids.to(device), ((places >= spans[:, :1]) & (places < spans[:, 1:])).to(device)


def teach(ids, head):
    """The model's features, and its probabilities for the head's ids."""
    states = model.model(ids, output_hidden_states=True, use_cache=False).hidden_states
    logits = states[-1] @ model.lm_head.weight[head.ids].T
    return torch.cat([states[each] for each in head.taps(len(states) - 1)], -1), (logits / TEMPERATURE).softmax(-1)


def loss_of(head, ids, is_answer, features, targets):
    """Each position drafts several tokens. A later one attends to the text so far, and to that position's drafts."""
    length, cache, loss = ids.shape[1] - DRAFTS, DynamicCache(), 0
    hidden, itself = head.fc(features[:, :length]), torch.eye(length, dtype=torch.bool, device=device)
    for draft in range(DRAFTS):
        own = slice(draft + 1, draft + 1 + length)
        mask = torch.cat([itself.cummax(0).values, *[itself] * draft], 1)[None, None]
        positions = torch.arange(own.start, own.stop, device=device)[None]
        hidden = head(model.model.embed_tokens(ids[:, own]), hidden, positions, mask, cache)
        logprobs = (head.lm_head(head.norm(hidden)) / TEMPERATURE).log_softmax(-1, dtype=dtype)
        losses = -(targets[:, own] * logprobs).sum(-1, dtype=torch.float32)
        loss += 0.8**draft * (losses * is_answer[:, own]).sum() / is_answer[:, own].sum().clamp(min=1)
    return loss


conversations = [each for done in range(0, CONVERSATIONS, 1024) for each in converse(min(CONVERSATIONS - done, 1024))]
counts = torch.cat([ids for ids, _ in conversations]).bincount(minlength=model.config.vocab_size)
layers = model.config.num_hidden_layers
settings = {"num_hidden_layers": 1, "eagle_aux_hidden_state_layer_ids": [2, 3 * layers // 4, layers - 1]}
head = fd.Eagle3Head(
    LlamaConfig(**model.config.to_dict() | settings | {"intermediate_size": 3072, "tie_word_embeddings": False}),
    counts.topk(DRAFT_VOCABULARY).indices.sort().values,
).to(device)
head.lm_head.weight.data.copy_(model.lm_head.weight[head.ids])
head.norm.weight.data.fill_(0.5)

# The layers' states differ a hundredfold in size. They are scaled for training, and `fc` takes that over at the end.
ids, is_answer = batch_of(conversations[:BATCH])
scales = teach(ids, head)[0][is_answer].float().square().mean(0).rsqrt()
matrices = [each for name, each in head.named_parameters() if each.ndim == 2 and name != "lm_head.weight"]
others = [each for each in head.parameters() if all(each is not other for other in matrices)]
optimisers = [
    torch.optim.Muon(matrices, 3e-3, adjust_lr_fn="match_rms_adamw") if ON_GPU else torch.optim.AdamW(matrices),
    torch.optim.AdamW(others, 1e-3),
]
schedules = [
    torch.optim.lr_scheduler.LambdaLR(each, lambda step: min((step + 1) / 30, 1, 2 * (1 - step / STEPS)))
    for each in optimisers
]
for step in range(STEPS):
    ids, is_answer = batch_of([conversations[each] for each in torch.randint(CONVERSATIONS, (BATCH,)).tolist()])
    features, targets = teach(ids, head)
    with torch.autocast(device, dtype, enabled=ON_GPU):
        loss = loss_of(head, ids, is_answer, features * scales, targets)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(head.parameters(), 1.0)
    for optimiser, schedule in zip(optimisers, schedules, strict=True):
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    if step % math.ceil(STEPS / 10) == 0:
        print(f"step {step}: loss {loss.item():.2f}")
head.fc.weight.data *= scales
for each in head.eval().parameters():  # and not its RoPE frequencies
    each.data = each.data.to(dtype)
if FOLDER:
    head.save_pretrained(FOLDER)

asked = chats(["Suggest a few things to see in Lisbon."], add_generation_prompt=True)
output = model.generate(**asked, do_sample=True, temperature=TEMPERATURE, max_new_tokens=ANSWER, speculate=head)
print(tokenizer.decode(output[0, asked.input_ids.shape[1] :], skip_special_tokens=True))
print(fd.last_run(model))
