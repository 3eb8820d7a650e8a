"""Compiles one half of the kernels for one card, with no GPU, and prints what was built as JSON.

It is a program of its own because Triton cannot compile in a process that has its interpreter on.
"""

import collections
import json
import re
import sys
from dataclasses import replace

import torch

from hf_fastdecode import FusedBeamScorer, TokenTrie, ops
from hf_fastdecode.cache import pages
from hf_fastdecode.cache.states import State
from hf_fastdecode.kernels import launch
from hf_fastdecode.kernels.compiler import variants
from hf_fastdecode.kernels.sampling.noise import Noise, write_noise
from hf_fastdecode.model.attention import Geometry, Query, Vectors
from hf_fastdecode.model.attention import launcher as attention
from hf_fastdecode.model.recurrence import launcher as recurrence
from hf_fastdecode.ops import backend, device_profile, layers, projections, tiles
from hf_fastdecode.ops.checksum import Checksum
from hf_fastdecode.ops.drafts import Drawn, Running, Span
from hf_fastdecode.ops.experts import Gate
from hf_fastdecode.ops.experts import launcher as experts
from hf_fastdecode.ops.guidance import Mix
from hf_fastdecode.ops.linear import Adapter, Layer
from hf_fastdecode.ops.norms import Norm
from hf_fastdecode.ops.penalties import no_ids
from hf_fastdecode.ops.sampling import launcher as sampling
from hf_fastdecode.ops.stage import AtLength, Bias, Constraint, Decay, Phrase, Source, Stage, Timestamps
from hf_fastdecode.ops.state import Draw, Progress

from ..ops.formats import FORMATS, random_layer
from .hazards import overwritten_operands

CPU = torch.device("cpu")
TORCH_NOISE = Noise(None, None, None, launch.Long(1), launch.Long(2), launch.Aligned(256), torch.zeros(0).long(), 0)


def exercise_the_rarer_steps(kernels, logits, ids):
    for mix in (Mix(1.5, normalises=True, rounds=True), Mix(3.0, normalises=False)):
        kernels.guide(logits.expand(2, -1).contiguous(), mix)
    rules = Stage(
        sequence_bias=(Phrase((1, 2), 1.0, 1),),
        encoder_repetition_penalty=1.5,
        encoder_ids=Source(ids),
        encoder_ngrams=Source(ids[..., None]),
        dry_multiplier=torch.ones(1),
        dry_padding=ids == 0,
        penalty_exempt_ids=(1,),
        trie=Constraint(TokenTrie([[1]], start=0), 1),
        remove_invalid=True,
        length_decay=Decay(1.1, (1,), True),
        timestamps=Timestamps(9, 5, 20, True),
        top_n_sigma=1.0,
        renormalise=True,
    )
    kernels.Scoring(rules, 1, 1024, CPU).write(logits, ids, logits.float())
    masked = Stage(grammar=lambda ids, words: torch.zeros(1, words, dtype=torch.int32))
    bands = replace(masked, typical_p=0.9, eta_cutoff=0.1, xtc_probability=torch.ones(1))
    for stage, draw in ((bands, Draw(logprobs="processed")), (masked, Draw(greedy=True, logprobs="raw"))):
        sampler = kernels.Sampler(kernels.Scoring(stage, 1, 1024, CPU), replace(draw, needs_a_score=True), Progress())
        sampler(logits, ids, 0, ids[:, 0], logits[:, 0].float())


def exercise_sampling():
    kernels = backend.load("triton").ops
    logits, ids = torch.zeros(4, 1024, dtype=torch.bfloat16), torch.zeros(4, 8, dtype=torch.int64)
    everything = Stage(
        logit_bias=Bias(sparse=({1: 1.0},)),
        repetition_penalty=torch.ones(4),
        frequency_penalty=0.5,
        no_repeat_ngram_size=2,
        min_length=3.0,
        eos_token_id=(1,),
        forced_bos=AtLength(1, (2,)),
        top_k=5.0,
    )
    flags = torch.zeros(4, dtype=torch.bool)
    progress = Progress(finished=flags, failed=flags, end_ids=ids[:1], pad=0)
    scoring = kernels.Scoring(everything, 4, 1024, CPU)
    kernels.Sampler(scoring, Draw(greedy=True), progress)(logits, ids, 0, ids[:, 0], None)
    scoring.reorder(ids[:, 0], 2)
    ops.sample(logits.float(), logprobs="processed")
    lengths = ids[:, 0].clone()
    verifies = Progress(flags, flags, flags, lengths, lengths, end_ids=ids[:1])
    sampler = kernels.Sampler(
        kernels.Scoring(everything, 4, 1024, CPU, lengths=lengths), Draw(steps=lengths, logprobs="raw"), verifies
    )
    sampler(logits, ids, 0, ids[:, 0], logits[:, 0].float())
    running, drawn = Running(lengths, lengths, *[flags] * 3), Drawn(ids, ids.float())
    kernels.drafts.look_up(ids, lengths, ids, 2)()
    window, write = kernels.drafts.lay_out(ids, lengths, Span(0, 1, 2, 5), running)
    write(None)
    kernels.drafts.rescore(logits, logits[:, :64].clone(), logits.new_zeros(1024, 64), logits[0, :64], 512)
    kernels.drafts.accept(drawn, lengths, running, drawn, window, ids[:1])()
    exercise_the_rarer_steps(kernels, logits[:1], ids[:1])

    ops.sample(logits.half().t(), top_p=0.9, seed=1, step=0, logprobs="processed", from_probabilities=True)
    ops.filter_logits(logits.float()[:, 1:], top_p=0.9, min_tokens_to_keep=2)
    ops.apply_penalties(logits, ids, presence_penalty=1.0, skip=flags)
    ops.beam_step(logits, [0, 1, 4], 2, previous_scores=[0.0] * 4, previous_ids=[0] * 4, end_ids=1)
    search = FusedBeamScorer(4, diversity_rate=0.1, num_beam_groups=2, diversity_penalty=1.0).start(1, max_new_tokens=2)
    search.step(logits)
    ops.beam_step(logits, [0, 4], 64)
    plain = FusedBeamScorer(4, patience=2).start(1, max_new_tokens=2)
    plain.step(logits)
    plain._state.allocate(1024, CPU, backend.load("triton"), with_ids=True)
    plain._state.advance(plain._selectors[True], None, ids)
    kernels.trace_back(search._state.trail, no_ids(1, CPU).new_zeros(4), 1)
    launch.Launch(launch.probe, CPU, (1, 1))(flags.int())
    for noise in (TORCH_NOISE, TORCH_NOISE._replace(log1p=1)):
        launch.Launch(write_noise, CPU, (1, 1))(noise, logits.float(), launch.Long(1024))


def attend(query, *, share=4, segments=1, causal=False, imported=False, verifies=False, cascades=False, reads=False):
    stored = (query.keys or query.queries).values
    layer = pages.Layer(1 if query.keys is None else stored.shape[1], stored.shape[2], stored.dtype)
    layer = layer._replace(grows=reads or query.keys is not None)
    launcher = attention.Attention(Geometry((layer,), segments, share, causal, imported, verifies, cascades), CPU)
    launcher.record([torch.zeros(1, 1, 2)])
    launcher(0, query)


def moe(tokens, bank, gate):
    chosen, inputs = (
        torch.zeros(tokens, 2).long(),
        torch.zeros(tokens, bank.depth, dtype=torch.bfloat16 if bank.quantisation else bank.weight.dtype),
    )
    experts.project(inputs, experts.route(chosen, chosen[:, 0], 4), bank, gate, None if gate else chosen.float())


def exercise_quantised_weights():
    """The tiles with the most shared memory, and each format once."""
    rows = torch.zeros(2048 if most_rows() > 1 else 1, 1024, dtype=torch.bfloat16)
    counts = dict.fromkeys(FORMATS, (64,)) | dict.fromkeys(("asymmetric w4a16", "fp8", "fp8 by block"), (64, 2048))
    for name, own in (
        counts | {"gptq": (1,), "awq": (1,), "nf4": (2048,), "w4a16": (2048,), "reordered gptq": (64, 128)}
    ).items():
        layer = random_layer(name, 2048, 1024, device=CPU)
        for count in own:
            projections.project(rows[:count], [layer], rows.dtype)
    for name in ("w4a16", "gptq"):
        projections.project(rows, [random_layer(name, 2**14, 1024, device=CPU)], rows.dtype)
    tiles.dequantised(layer, rows.dtype, 0, 64)
    for name, tokens in (("mxfp4", 1), ("mxfp4", 8), ("mxfp4", 1024), ("fp8 by block", 64)):
        moe(tokens, random_layer(name, 256, 1024, experts=(4,), device=CPU), Gate())


def exercise_the_forward():
    exercise_quantised_weights()
    half = torch.zeros(1, 2, 4, 64, dtype=torch.bfloat16)
    new, angles = Vectors(half[0].transpose(0, 1).float()), half[0, 0]
    wide, widest = (Vectors(half.new_zeros(4, 8, dim)) for dim in (128, 512))  # with the most shared memory
    attend(Query(wide, None, None, 1.0), imported=True)
    attend(Query(wide, wide, wide, 1.0, window=2, chunked=True), share=128, causal=True)
    for dim in (64, 128, 256):  # Llama-1B's, the 8B's, and Gemma's or Qwen3.5's
        heads = Vectors(half.new_zeros(4, 32, dim).half()), *[Vectors(half.new_zeros(4, 8, dim).half())] * 2
        attend(Query(*heads, 1.0), share=1, segments=4)
        attend(Query(*heads, 1.0), share=16)
        attend(Query(*heads, 1.0), share=128, causal=True)
    attend(Query(widest, widest, widest, 1.0))
    attend(Query(*[Vectors(wide.values.float())] * 3, 1.0))
    attend(Query(widest, widest, widest, 1.0), share=128, causal=True)
    rules = {"window": 2, "softcap": 2.0, "bias": angles.float(), "sinks": angles[0], "record": 0}
    attend(Query(new, new, new, 1.0, **rules), imported=True)
    attend(Query(wide, wide, wide, 1.0, window=2), share=16, imported=True, verifies=True)
    layers.normalise(half, None, Norm(1e-6, angles[0], angles[1], centred=True, around_one=True), half.dtype)
    layers.gate(half, half, gelu=True)
    layers.normalise(half, None, Norm(1e-6), half.dtype, half[0])
    moe(
        64, Layer(half.new_zeros(4, 40, 24).float().mT, half.new_zeros(4, 24).float()), Gate(True, False, 1.7, 7.0, 1.0)
    )
    states = recurrence.States((State(0, "", 0, (64, 4), half.dtype),), 4, None, CPU)
    states.convolve(0, angles, half.new_zeros(64, 4), angles[0], silu=True)
    states = recurrence.States((State(0, "", 0, (64, 4), half.dtype),), 4, 4, CPU)
    states.convolve(0, angles, half.new_zeros(64, 4), angles[0], silu=True)
    states, steps = recurrence.States((State(0, "", 0, (2, 128, 128), torch.float32),), 4, 4, CPU), torch.zeros(4, 2)
    for dtype in (half.dtype, torch.float32):
        states.delta_rule(0, *[half.new_zeros(4, 2, 128).to(dtype)] * 3, steps, steps.to(dtype))
    states.scan(0, *[half.new_zeros(4, 256)] * 2, torch.zeros(256, 1), *[half.new_zeros(4, 1, 128)] * 2)
    kinds = (State(0, "conv_states", 0, (64, 4), half.dtype), State(0, "", 0, (2, 128, 128), torch.float32))
    states = recurrence.States(kinds, 4, 1, CPU, torch.zeros(4).long())
    states.convolve(0, angles, half.new_zeros(64, 4), angles[0], silu=True)
    states.delta_rule(1, *[half.new_zeros(4, 2, 128)] * 3, steps, steps)
    states.scan(1, *[half.new_zeros(4, 256)] * 2, torch.zeros(256, 1), *[half.new_zeros(4, 1, 128)] * 2)
    attend(Query(wide, None, None, 1.0, window=2), share=1, verifies=True, reads=True)
    adapted = Layer(angles, angles[0], adapters=(Adapter(angles.float(), angles.float()),) * 2)
    projections.project(angles[:1], [adapted, Layer(angles)], torch.float32)
    projections.project(torch.zeros(min(32, most_rows()), 256), [Layer(torch.zeros(64, 256))], torch.float32)
    projections.project_gated(angles[: most_rows()], adapted, adapted, half.dtype, gelu=True)


def stream_logits():
    """Every kernel that reads them in bulk, on what a model gives it."""
    kernels = backend.load("triton").ops
    logits, ids = torch.zeros(4, 1024, dtype=torch.bfloat16), torch.zeros(4, 8, dtype=torch.int64)
    scoring = kernels.Scoring(Stage(repetition_penalty=1.1, top_k=50.0), 4, 1024, CPU)
    kernels.Sampler(scoring, Draw(), Progress())(logits, ids, 0, ids[:, 0], None)
    ops.filter_logits(logits, top_p=0.9)
    FusedBeamScorer(4).start(1, max_new_tokens=2).step(logits)


def stream_weights_and_caches():
    """Every kernel that reads them in bulk, on what a model gives it."""
    half = torch.zeros(0, dtype=torch.bfloat16)
    cached = half.new_zeros(1, 2, 4, 64)
    new, angles = cached[0].transpose(0, 1), cached[0, 0]
    turned = Vectors(new, Norm(1e-6, angles[0]), angles, angles)
    attend(Query(turned, turned, Vectors(new), 1.0))
    attend(Query(turned, turned, Vectors(new), 1.0), share=16, cascades=True)
    attend(Query(turned, turned, Vectors(new), 1.0), share=8, verifies=True)
    attend(Query(turned, turned, Vectors(new), 1.0), share=128, causal=True)

    gates, ups = (Layer(half.new_zeros(2048, 2048)) for _ in range(2))
    for count in (1, 32, 64, 128)[: most_rows()]:
        rows = half.new_zeros(count, 2048)
        projections.project(rows, [gates, ups], rows.dtype)
        projections.project_gated(rows, gates, ups, rows.dtype, gelu=False)
        if count <= 64:
            layers.normalise(projections.project_in_parts(rows, ups), rows, Norm(1e-6, rows[0]), rows.dtype)
    layers.gate(rows, rows, gelu=False)
    projections.project_gated(rows[:64], *[Layer(gates.weight.float())] * 2, rows.dtype, gelu=False)
    for name, count in (("nf4", 1), ("nf4", 128), ("int8", 1), ("fp8", 32), ("w4a16", 1), ("w4a16", 32)):
        layer = random_layer(name, 2048, 2048, torch.float32, device=CPU)._replace(bias=torch.zeros(2048))
        projections.project_gated(rows[: min(count, most_rows())], layer, layer, rows.dtype, gelu=False)

    weights = half.new_zeros(4, 1440, 2880)
    for tokens in (1, 64, 512):
        moe(tokens, Layer(weights), Gate())
        moe(tokens, Layer(weights.mT), None)
    states, heads = (
        recurrence.States((State(0, "", 0, (2, 128, 128), torch.float32),), 4, None, CPU),
        torch.zeros(4, 2, 128),
    )
    states.store(0, states.load(0))
    Checksum()([weights], "triton")
    states.delta_rule(0, heads, heads, heads, heads[..., 0], heads[..., 0])
    latent, tail, queries = (Vectors(half.new_zeros(4, *size)) for size in ((1, 512), (1, 64), (16, 576)))
    attend(Query(queries, latent, tail, 1.0, latent=512), imported=True)
    attend(Query(queries, latent, tail, 1.0, latent=512), share=128, causal=True)


def unchanged(sums):
    return sums


def loads(ptx):
    """How many instructions read global memory, by the bytes that each reads."""
    direct = re.findall(r"ld\.global\S*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    copied = re.findall(r"cp\.async\.c[ag]\.shared\.global\S* \[[^]]*\], \[[^]]*\], (\w+)", ptx)
    sizes = [int(count or 1) * int(bits) // 8 for count, bits in direct] + [int(size, 0) for size in copied]
    return collections.Counter(sizes)


def passed(args):
    launch._lower(args, [], values := [])
    return values


def most_rows():
    """That a model gives the GEMM kernels."""
    return 128 if device_profile.profile_of(CPU).has_tensor_cores else 1


HALVES = {"sampling": (stream_logits, exercise_sampling), "forward": (stream_weights_and_caches, exercise_the_forward)}


def main(card, half):
    built, profile = [], device_profile.CARDS[card]

    def compile_only(self, *args):
        is_tiled = ".model." in self.kernel.__module__  # The others' variants differ in no way that another GPU minds.
        if card != "H100" and not is_tiled and any(each["name"] == self.kernel.__name__ for each in built):
            return
        compiled = variants.run_triton(self.variant(*args))
        ptx, sizes = compiled.asm["ptx"], {"bytes": len(compiled.asm["cubin"]), "shared": compiled.metadata.shared}
        facts = {"loads": loads(ptx), "waits": "griddepcontrol.wait" in ptx}
        facts["unpassed"] = len(re.findall(r"\.param \S+ .*_param_\d+\b,?$", ptx, re.M)) - len(
            passed(args + self.fixed)
        )
        facts["races"] = overwritten_operands(compiled.asm["cubin"]) if "wgmma" in ptx else []
        built.append({"name": compiled.name, "overlaps": self.size.overlaps} | sizes | facts)

    launch.Launch.__call__, launch.current_stream = compile_only, lambda device: None
    launch.Launch._lacks, launch.capability_of = lambda *_: False, lambda device: profile.capability
    device_profile.WITHOUT_A_GPU = profile
    torch.empty = torch.zeros  # no kernel runs, and their outputs are used as indices
    backend.choose = lambda device: backend.load("triton")
    own_noise = sampling.next_noise
    sampling.next_noise = lambda draw, *args: (
        TORCH_NOISE._replace(steps=draw.steps) if draw.seeds is None else own_noise(draw, *args)
    )
    stream, exercise = HALVES[half]
    stream()
    aligned = len(built)
    exercise()
    print(json.dumps([kernel | {"aligned": index < aligned} for index, kernel in enumerate(built)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
