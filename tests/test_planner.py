import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from operands import BF16, E4M3, FNUZ, POLICIES, REDUCTIONS, pair

import streamk
from streamk import constants, gpus, ranking
from streamk.bench.classes import CLASSES

sizes = st.floats(0, 15).map(lambda power: round(2**power))


def plan(m, n, k, dtype=BF16, gpu="h100", **options):
    a, w = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return streamk.plan(a, w.T, gpu, **options)


def test_full_waves_are_not_cut():
    assert plan(12 * 128, 44 * 256, 4096, tile=(128, 256, 64)).policy == "data_parallel"


def test_a_deep_product_is_spread_over_the_chip():
    schedule = plan(512, 512, 65536).schedule
    assert schedule.max_workers_per_tile > 2
    assert (schedule.steps_per_worker > 0).sum() > 100


def test_a_nearly_empty_last_wave_is_shared_out():
    assert plan(7 * 128, 19 * 256, 16384, tile=(128, 256, 64)).schedule.efficiency > 0.9


def test_workers_on_an_unaligned_row_major_weight_stay_in_step():
    chosen = streamk.plan(*pair(8, 53510, 3328, layouts="Rr", device="meta"), "h100")
    assert chosen.kernel_shape.in_strands
    assert chosen.candidates[0].deal.is_aligned


def test_small_m_swaps_the_operands():
    chosen = plan(3, 8192, 8192)
    assert chosen.kernel_shape.swapped
    assert chosen.tile[0] == 16


@given(sizes, sizes, sizes, st.sampled_from(POLICIES), st.sampled_from(REDUCTIONS), st.booleans())
def test_the_workspace_stays_under_64_mb(m, n, k, policy, reduction, fp8):
    chosen = plan(m, n, k, E4M3 if fp8 else BF16, policy=policy, reduction=reduction)
    assert chosen.workspace_bytes < 63e6
    assert policy in ("auto", chosen.policy)


def test_screening_loses_little_against_pricing_every_shape(monkeypatch):
    shapes = [
        shape for name in ("corpus", "waves", "deep") for shape in CLASSES[name].shapes(name, 7, 8)
    ]

    def predicted():
        ranking._rank.cache_clear()
        return np.array([plan(*shape).candidates[0].estimate.total for shape in shapes])

    screened = predicted()
    monkeypatch.setattr(ranking, "_PRICED", 200)
    losses = screened / predicted()
    ranking._rank.cache_clear()
    assert losses.mean() < 1.02
    assert losses.max() < 1.15


@pytest.mark.filterwarnings("error")
def test_few_workers_get_only_clusters_that_they_can_form():
    for workers in range(1, 20):
        assert plan(1024, 1024, 1024, workers=workers).cluster.among(workers) > 0


def test_a_tile_is_as_wide_as_fills_the_machine():
    chosen = plan(1079, 4096, 7168, policy="data_parallel")
    assert chosen.kernel_shape.trim > 0
    assert chosen.schedule.space.tiles > 125


@pytest.mark.parametrize("layout", "rc")
def test_few_rows_need_no_copy_of_an_unaligned_weight(layout):
    def copies_b(m):
        a = torch.empty(m, 4095, dtype=BF16, device="meta")
        b = torch.empty_strided(
            (4095, 16383), (16383, 1) if layout == "r" else (1, 4095), dtype=BF16, device="meta"
        )
        return streamk.plan(a, b, "h100").repacks[1] is not None

    assert [copies_b(m) for m in (1, 17, 64, 32768)] == [False, False, False, True]


def test_few_columns_need_no_copy_of_a_large_unaligned_a():
    assert [plan(8000, n, 5055).repacks[0] is not None for n in (128, 4096)] == [False, True]


@pytest.mark.parametrize("shape", [(1, 28672, 8192), (4096, 4096, 4096), (300, 5120, 13824)])
def test_no_prediction_beats_the_hardware(shape):
    chosen, (m, n, k) = plan(*shape), shape
    gpu = gpus.H100
    limit = max(2 * m * n * k / (gpu.sms * gpu.sm_rate), 2 * (m + n) * k / gpu.bandwidth)
    assert limit < chosen.candidates[0].estimate.total < 2 * limit + constants.FITTED.launch


def test_the_cpu_follows_an_h100s_schedule():
    a, b = pair(100, 1024, 4096)
    cpu, h100 = streamk.plan(a, b), streamk.plan(a, b, "h100")
    assert (cpu.executor, h100.executor) == ("reference", "hopper")
    assert (cpu.schedule.units == h100.schedule.units).all()


def test_other_gpus_get_the_portable_kernel():
    chosen = plan(1000, 1000, 1000, gpu="a100")
    assert (chosen.executor, chosen.workers) == ("portable", 108)


@pytest.mark.parametrize("layouts", ["RR", "RC", "CR", "CC"])
def test_only_operands_that_wgmma_cannot_read_are_repacked(layouts):
    def repacks(*arguments):
        return streamk.plan(*pair(40, 50, 60, *arguments), "h100").repacks

    assert repacks((BF16, BF16), layouts) == (None, None)
    assert None not in repacks((BF16, BF16), layouts.lower())


def test_a_row_major_fp8_weight_is_transposed_where_that_is_cheapest():
    def transposing(m):
        a, b = (
            torch.empty(shape, dtype=E4M3, device="meta") for shape in [(m, 8192), (8192, 8192)]
        )
        chosen = streamk.plan(a, b, "h100")
        return chosen.kernel_shape.in_registers, chosen.repacks[1] is not None

    assert transposing(8) == (True, False)
    assert transposing(16384) == (False, True)


def test_a_plan_says_what_and_why():
    chosen = plan(1100, 4096, 14337)
    text = str(chosen)
    assert all(word in text for word in ("hopper", chosen.policy, "data_parallel", "why", "repack"))
    assert "x".join(map(str, chosen.tile)) in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu": "tpu"}, "unknown gpu 'tpu'.*h100"),
        ({"tile": (7, 7, 7)}, r"no tile \(7, 7, 7\).*\(128, 200 to 256 by 8, 64\)"),
        ({"tile": (128, 256, 64), "executor": "portable"}, r"no tile.*\(128, 128, 64\)"),
        ({"gpu": "a100", "executor": "hopper"}, "does not run on A100"),
        ({"executor": "hopper", "dtype": FNUZ[0]}, "fnuz"),
    ],
)
def test_what_a_gpu_lacks_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        plan(64, 64, 64, **options)


def test_a_misspelt_option_is_named():
    with pytest.raises(TypeError, match="no option 'bais'"):
        plan(64, 64, 64, bais=None)


def test_a_column_major_a_is_priced_as_it_lies():
    a, b = (torch.empty(shape, device="meta") for shape in [(16384, 1000), (256, 16384)])
    assert streamk.plan(a.T, b.T, "h100").repacks == (None, None)
