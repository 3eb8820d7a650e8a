"""The choice of a forward needs no model and no device."""

import math
from dataclasses import replace

import pytest

from hf_fastdecode.fallbacks import Code, Fallback
from hf_fastdecode.model.proof import Proof
from hf_fastdecode.model.spec import ModelSpec
from hf_fastdecode.model.step import Form
from hf_fastdecode.runner.route import CallShape, Kind, choose_route

STEP = Proof(Form(), 0, False, (100, math.inf), None, {}, False, 0)
TEXT, SPEC, HOOK = CallShape((), 12, longest=10), ModelSpec(step=STEP), Fallback(Code.USER_CODE, "of a hook")
LONG, MLA = CallShape((), 3000, 3000), ModelSpec(step=STEP._replace(is_latent=True, limits=(math.inf, math.inf)))


@pytest.mark.parametrize(
    ("call", "spec", "kind", "codes"),
    [
        (TEXT, SPEC, Kind.PAGED, []),
        (TEXT._replace(longest=None), SPEC, Kind.IMPORTED, []),
        (TEXT._replace(longest=100), SPEC, Kind.IMPORTED, [Code.LENGTH]),
        (TEXT, replace(SPEC, cache_drop=("a_length", 12)), Kind.IMPORTED, [Code.LENGTH]),
        (TEXT, replace(SPEC, rope_follows_length=True), Kind.IMPORTED, [Code.LENGTH]),
        (TEXT, ModelSpec(step=STEP._replace(reads_length=True)), Kind.IMPORTED, [Code.STEP]),
        (TEXT, replace(SPEC, prefill_fallbacks=(HOOK,)), Kind.IMPORTED, [Code.USER_CODE]),
        (TEXT._replace(ignores_padding=True), ModelSpec(step=STEP._replace(reads_length=True)), Kind.PAGED, []),
        (LONG, MLA, Kind.IMPORTED, [Code.LENGTH]),
        (LONG._replace(needs_pages=True), MLA, Kind.PAGED, []),
        (CallShape((Fallback(Code.CACHE, "of it"),), 12), ModelSpec((HOOK,)), Kind.EAGER, [Code.USER_CODE, Code.CACHE]),
    ],
    ids=range(11),
)
def test_the_route_follows_from_the_call_and_the_spec(call, spec, kind, codes):
    route = choose_route(call, spec)
    assert (route.kind, [each.code for each in route.fallbacks]) == (kind, codes)
