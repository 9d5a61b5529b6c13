"""Kernel variants that cover every pair of settings, run on a Hopper GPU.

Without one they are only compiled, which is slow, so then one stands for each shape and its
transposed twin.
"""

import dataclasses
import functools
import itertools
import random
import re

import pytest
import torch
from operands import (
    BF16,
    E4M3,
    FP32,
    HAS_HOPPER,
    LAYOUTS,
    PAIRS,
    REDUCTIONS,
    among_nans,
    assert_exact,
    integers,
    pair,
    scaled_pair,
    scales,
)
from stacked import (
    assert_equal,
    by_group,
    groups,
    integer_stack,
    offsets,
    stack_among_nans,
    stacked_scales,
)

import streamk
from streamk import direct, dtypes, fitting, formulas, gpus, planner, views
from streamk.arguments import Call, read_call
from streamk.calls import plan_with_inputs
from streamk.checks import checked_problem
from streamk.kernel_shapes import (
    HOPPER_16_BIT,
    HOPPER_FP8,
    HOPPER_IN_REGISTERS,
    HOPPER_IN_STRANDS,
    PORTABLE,
)
from streamk.options import Options
from streamk.problem import Matrix, Problem, Scale
from streamk.schedulers import policies
from streamk.schedulers.clusters import ALONE, CLUSTERS
from streamk.schedulers.schedules import DealtSchedule, dealt
from streamk.torch_dtypes import to_torch

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget

from streamk.kernels import build, dealer, hopper, portable, repack
from streamk.kernels.hopper import assembly, merging
from streamk.launch import Launch

SM_90 = GPUTarget("cuda", 90, 32)
SHAPE = 464, 608, 1104
FP8_PAIRS = ["fp8", "bf8", "bf8xfp8"]
SCALES = [("none", "none"), ("line", "line"), ("1x128", "128x128")]
KINDS = {
    "none": None,
    "line": Scale(1, False, (1, 1)),
    "1x128": Scale(1, True, (1, 1)),
    "128x128": Scale(128, True, (1, 1)),
}
COMMON = {
    "scales": SCALES,
    "out_dtype": [BF16, FP32, E4M3],
    "out_layout": "RCrc",
    "reduction": REDUCTIONS,
    "epilogue": ["none", "relu", "swiglu"],
}
FAMILIES = [
    ("hopper", HOPPER_16_BIT, {"dtypes": ["fp16", "bf16", "fp32"], "layouts": LAYOUTS}),
    ("hopper", HOPPER_IN_STRANDS, {"dtypes": ["bf16", "fp16"], "layouts": ["rc", "cr"]}),
    ("hopper", HOPPER_FP8, {"dtypes": FP8_PAIRS, "layouts": ["RC"], "fast_accum": [False, True]}),
    (
        "hopper",
        HOPPER_IN_REGISTERS,
        {
            "dtypes": ["bf16xfp8", "bf8xfp16", "fp8xbf8", "fp32"],
            "layouts": LAYOUTS,
            "scales": [*SCALES, ("128x128", "1x128")],
        },
    ),
    (
        "portable",
        PORTABLE,
        {"dtypes": ["fp8xbf8", "bf8xfp16", "fp32"], "layouts": ["RC", "CR", "rc"]},
    ),
]


def pairwise(is_legal, **factors):
    """Greedily, few legal combinations in which every two values that can meet do."""
    generator = random.Random(0)
    drawn = [
        tuple((name, generator.choice(each)) for name, each in factors.items()) for _ in range(1500)
    ]
    met = {row: set(itertools.combinations(row, 2)) for row in drawn if is_legal(dict(row))}
    unmet = set().union(*met.values())
    while unmet:
        best = max(met, key=lambda row: len(met[row] & unmet))
        unmet -= met[best]
        yield dict(best)


def call(case, device):
    """The case's operands, options and exact result, and the storage around its output."""
    m, n, k = SHAPE
    a, b = pair(m, n, k, PAIRS[case["dtypes"]], case["layouts"], device)
    options, result = scaled_pair(a, b, case["scales"], "CR")
    if case["epilogue"] == "relu":
        bias, residual = integers((1, n), device=device)[0], integers((m, n), device=device)
        options.update(activation="relu", bias=bias, residual=residual, scale_out=0.5)
        result = ((result + bias).relu() + residual) / 2
    elif case["epilogue"] == "swiglu":
        # So far from zero that silu is the identity, in FP32.
        bias = torch.tensor([2048.0, 0], device=device).repeat_interleave(n // 2)
        options.update(activation="swiglu", bias=bias, scale_out=2.0**-11)
        result = (result[:, : n // 2] + 2048) * result[:, n // 2 :] / 2048
    options["out"], storage = among_nans(
        result.shape, case["out_dtype"], case["out_layout"], device
    )
    options.update(reduction=case["reduction"], fast_accum=case.get("fast_accum", False))
    return a, b, options, result, storage


def fitted(name, case, problem, promote):
    """The case's kernel shape as fitted to the problem, or None if it does not fit."""
    shape = case["shape"]
    if name == "portable":
        shapes = fitting.portable_shapes(problem, gpus.H100)
        return next((each for each in shapes if each.tile[:2] == shape.tile[:2]), None)

    def outline(each):
        swapped = each.swapped and (each.in_strands or not each.in_registers)
        through = each.in_registers, each.in_strands
        return each.consumers, each.rows, sum(each.widths), through, swapped

    shapes = fitting.hopper_shapes(problem, promote)
    return next((each for each in shapes if outline(each) == outline(shape)), None)


def is_legal(name, case):
    m, n, k = SHAPE
    a, b = (
        Matrix.packed(dtypes.from_torch("dtype", dtype), shape, int(layout in "Rr"))._replace(
            aligned_start=layout.isupper()
        )
        for dtype, shape, layout in zip(
            PAIRS[case["dtypes"]], [(m, k), (k, n)], case["layouts"], strict=True
        )
    )
    gated = case["epilogue"] == "swiglu"
    kinds = [KINDS[each] for each in case["scales"]]
    out = Matrix.packed(dtypes.FP32, (m, n // (1 + gated)), 1)
    problem = Problem(a, b, out, *kinds, activation="swiglu" if gated else None)
    return fitted(name, case, problem, problem.promotes(case.get("fast_accum", False))) is not None


def variants():
    for name, shapes, factors in FAMILIES:
        legal, met = functools.partial(is_legal, name), set()
        for case in pairwise(legal, shape=shapes, **(COMMON | factors)):
            outline = tuple((dataclasses.asdict(case["shape"]) | {"swapped": None}).items())
            if outline in met and not HAS_HOPPER:
                continue
            met.add(outline)
            label = "-".join(map(str, [name, case["shape"].tile, *list(case.values())[1:]]))
            yield pytest.param(name, case, id=re.sub(r"torch\.|[ ']", "", label))


def schedules(plan):
    """Whole, cut, and sliced with workers that wait and that cannot; alone, and in any cluster."""
    space = plan.problem.space(plan.kernel_shape.tile)
    can_cluster = plan.executor == "hopper" and plan.kernel_shape.can_cluster
    deals = [("data_parallel", 10, None), ("hybrid", 14, None), ("stream_k", 132, None)]
    fitting_clusters = [each for each in CLUSTERS if each.fits(space)] if can_cluster else [ALONE]
    # In turn, so that every deal and every cluster is met.
    deals = [*deals, ("split_k", 1000, 9)] * 2
    for (policy, workers, splits), cluster in dict.fromkeys(
        zip(deals, itertools.cycle(fitting_clusters[::-1]))
    ):
        deal = policies.deal(cluster.space(space), cluster.among(workers), policy, splits)
        yield DealtSchedule(space, workers, policy, deal, cluster)


@pytest.mark.parametrize(("name", "case"), list(variants()))
def test_variant(name, case):
    a, b, options, result, storage = call(case, "cuda" if HAS_HOPPER else "cpu")
    plan, inputs = plan_with_inputs(a, b, "h100", executor=name, **options)
    plan = dataclasses.replace(plan, kernel_shape=fitted(name, case, plan.problem, plan.promotes))
    variant = {"hopper": hopper, "portable": portable}[name].Variant.of(plan)
    kernel = build.compile_variant(variant, SM_90)
    assert kernel.metadata.shared <= fitting.HOPPER_SHARED_BYTES
    assert ("wgmma.mma_async" if name == "hopper" else "mma") in kernel.asm["ptx"]
    if HAS_HOPPER:
        out = options["out"]
        wanted = formulas.saturated(result.float(), out.dtype).to(out.dtype).float()
        shapes = fitting.served(plan.problem, [plan.kernel_shape])
        for shape in {shapes[0], shapes[-1], random.Random(str(case)).choice(shapes)}:
            narrowed = dataclasses.replace(plan, kernel_shape=shape)
            for schedule in schedules(narrowed):
                out.copy_(torch.full(out.shape, torch.nan))
                own = dataclasses.replace(narrowed, schedule=schedule, cluster=schedule.cluster)
                Launch(own, out.device).run(inputs, out)
                torch.testing.assert_close(
                    out.float(),
                    wanted,
                    rtol=0,
                    atol=0,
                    msg=f"{schedule}, {schedule.cluster}: {{}}".format,
                )
        assert int(storage.isnan().sum()) == storage.numel() - out.numel()


@pytest.mark.skipif(not HAS_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("layout", "RC")
@pytest.mark.parametrize("tile", [(16, 64, 128), (72, 128, 64)], ids=str)
def test_strands_take_any_start_and_pitch(tile, layout):
    """What TMA reads before a line is NaN, and the last line ends with its storage."""
    m, n, k = 70, 203, 333
    a, (lines, length) = integers((m, k), device="cuda"), (k, n) if layout == "R" else (n, k)
    for start, pitch in itertools.product(range(8), range(336, 344)):
        storage = torch.full((start + (lines - 1) * pitch + length,), torch.nan).to("cuda", BF16)
        b = storage.as_strided((lines, length), (pitch, 1), start)
        b = b if layout == "R" else b.T
        b.copy_(integers(b.shape, device="cuda"))
        if start == pitch % 8 == 0:
            continue
        plan, inputs = plan_with_inputs(a, b, "h100", out_dtype=FP32)
        served = fitting.served(plan.problem, fitting.hopper_shapes(plan.problem, False))
        (shape,) = (each for each in served if each.in_strands and each.tile == tile)
        schedule = dealt(plan.problem.space(tile), 5, "stream_k", None)
        plan = dataclasses.replace(plan, kernel_shape=shape, schedule=schedule, cluster=ALONE)
        assert plan.repacks == (None, None)
        c = Launch(plan, a.device, shape=(m, n)).run(inputs, None)
        assert_exact(c, a, b, (start, pitch))


STACKS = {
    "bf16": ("bf16", "RC", ("none", "none")),
    "bf16-transposed": ("bf16", "CR", ("none", "line")),
    "fp8-blocks": ("fp8", "RC", ("1x128", "128x128")),
    "fp8-transposed": ("fp8", "RR", ("line", "line")),
    "fp8-weights": ("bf16xfp8", "RC", ("none", "128x128")),
}


def stack_call(kind, name, device):
    """The operands, options and exact result of a batch, or of groups of rows or of K."""
    (names, layouts, granularities), (m, n, k), sizes = STACKS[name], SHAPE, [0, 301, 1, 0, 150]
    if kind == "depths":
        a, b = pair(m, n, 464, PAIRS[names], "CR", device)
        spans = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        exact = torch.stack([a[:, span].double() @ b[span].double() for span in spans])
        return a, b, {"offs": offsets(sizes, device)}, exact
    a, b, offs = groups(sizes, n, k, PAIRS[names], layouts, device, spare=m - sum(sizes))
    if kind == "batch":
        a, b = map(integer_stack, [5, 5], [(m, k), (k, n)], PAIRS[names], layouts, [device] * 2)
    scale_a, each_a = scales(granularities[0], m, k, device)
    scale_b, each_b = stacked_scales(5, granularities[1], n, k, device)
    options = {"scale_a": scale_a, "scale_b": None if scale_b is None else scale_b.mT}
    left, right = a.double() * each_a, (b.double().mT * each_b).mT
    if kind == "batch":
        return a, b, options, left @ right
    return a, b, options | {"offs": offs}, by_group(left, right, offs)


@pytest.mark.parametrize("third", range(3 if HAS_HOPPER else 1))
@pytest.mark.parametrize(
    ("kind", "name"), [*itertools.product(["batch", "rows"], STACKS), ("depths", "bf16")]
)
def test_stacks(kind, name, third):
    """A GPU runs every kernel shape. Without one, one of them compiles."""
    a, b, options, result = stack_call(kind, name, "cuda" if HAS_HOPPER else "cpu")
    out, storage = stack_among_nans(5, SHAPE[:2], BF16, "R", a.device)
    out = out[0] if kind == "rows" else out
    fields, inputs = read_call(a, b, out=out, **options)
    call = views.folded(Call(*fields))
    shapes = planner.kernel_shapes(checked_problem(call), gpus.H100, "hopper", Options())
    for shape in shapes[third::3] if HAS_HOPPER else [random.Random(kind + name).choice(shapes)]:
        shape = random.Random(name).choice(fitting.served(checked_problem(call), [shape]))
        plan = direct.planned(call, gpus.H100, Options(tile=shape.tile, workers=58))
        cluster = plan.cluster if shape.can_cluster else ALONE
        plan = dataclasses.replace(plan, kernel_shape=shape, cluster=cluster)
        kernel = build.compile_variant(hopper.Variant.of(plan), SM_90)
        assert kernel.metadata.shared <= fitting.HOPPER_SHARED_BYTES
        if kind != "batch":
            assert (
                "griddepcontrol" in build.compile_variant(dealer.Variant.of(plan), SM_90).asm["ptx"]
            )
        if HAS_HOPPER:
            Launch(plan, out.device).run(inputs, out.fill_(torch.nan))
            assert_equal(out, result, shape)
            assert int(storage.isnan().sum()) == storage.numel() - out.numel()


def test_only_our_ptx_is_rewritten_and_an_unknown_form_raises():
    load = "cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes"
    barriers = (
        "@%p1 mbarrier.init.shared::cta.b64 [%r4], 2;\n"
        "@%p1 mbarrier.arrive.expect_tx.shared::cta.b64 _, [%r4], 64;\n"
    )
    body = f"{barriers}@%p1 {load} [%r1], [%rd1, {{%r2, %r3}}], [%r4];"
    known = f".entry streamk_hopper(\n)\n{{\n{body}\n}}"
    assert "prefetch.tensor.2d.L2.global [%rd1, {%r2, %r3}];" in assembly.rewrite(known, 4)
    other = known.replace("streamk_hopper", "their_kernel")
    assert assembly.rewrite(other, 4) == other
    with pytest.raises(RuntimeError, match="does not know"):
        assembly.rewrite(known.replace("[%r4];", "[%r4], %rd2;"), 4)


def test_pieces_merge_into_a_wgmma_for_each_width_and_an_unknown_form_raises():
    def wgmma(width, sums, operands):
        name = f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32.bf16.bf16"
        return f"{name} {{{','.join(f'%r{i}' for i in sums)}}}, {operands}, 1;"

    first, second = wgmma(8, range(4), "%rd1, %rd2"), wgmma(8, range(4, 8), "%rd1, %rd3")
    marked = f"streamk_merge 2, 0, 8;\n{first}\n{second}\nstreamk_merged;"
    loop = f"\n$L__BB0_1:\n{marked}\n@%p1 bra $L__BB0_1;\n"
    merged = merging.rewrite(loop)
    assert wgmma(8, range(4), "left, right") in merged
    assert wgmma(16, range(8), "left, right") in merged
    assert merged.count("{right_low, right_high}, %rd2;") == merged.count("mma_async") == 2
    for between in "mov.b32 %r9, %r0;", "$L__BB0_2:":
        with pytest.raises(RuntimeError, match="does not know"):
            merging.rewrite(loop.replace(second, f"{between}\n{second}"))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("layout", "RCrcS")
@pytest.mark.parametrize("dtype", [dtypes.BF16, dtypes.FP8], ids=["bf16", "fp8"])
def test_repack(kernel_device, dtype, layout, axis):
    shape = (80, 304) if layout in "RC" else (77, 301)
    element = to_torch(dtype)
    source, _ = among_nans(shape, element, layout, kernel_device)
    source.copy_(torch.randn(shape).to(element))
    matrix = Matrix(dtype, shape, source.stride(), source.data_ptr() % 16 == 0)
    other = source[:, :5]
    for operands in (source,), (other, source):
        matrices = [matrix._replace(shape=tuple(each.shape)) for each in operands]
        axes = [1 - axis, axis][-len(operands) :]
        copying = repack.Repack(matrices, axes, gpus.H100, source.device)
        copies = [source.new_empty(size // dtype.itemsize) for size in copying.copy_bytes]
        copying.bind(0, *([each.data_ptr() for each in side] for side in (operands, copies)))()
        for copy, given, layout, inner in zip(copies, operands, matrices, axes, strict=True):
            copy = copy.as_strided(given.shape, layout.repacked(inner).strides)
            assert torch.equal(copy.float(), given.float())


@pytest.mark.parametrize("layouts", LAYOUTS)
@pytest.mark.parametrize("names", ["bf16", "fp8", "bf16xfp8"])
def test_every_m_is_served_by_at_most_16_kernels(names, layouts):
    def operand(shape, which):
        rows = layouts[which] == "R"
        blank = torch.empty(
            shape if rows else shape[::-1], dtype=PAIRS[names][which], device="meta"
        )
        return blank if rows else blank.T

    b = operand((4096, 6144), 1)
    sizes = {round(2 ** (step / 12)) for step in range(13 * 12 + 1)}
    plans = [streamk.plan(operand((m, 4096), 0), b, "h100") for m in sizes]
    assert len({hopper.Variant.of(plan) for plan in plans}) <= 16
