import copy
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamk import schedulers
from streamk.schedulers import POLICIES, IterationSpace, Row, encode, policies, schedule
from streamk.schedulers.clusters import CLUSTERS
from streamk.schedulers.schedules import DealtSchedule
from streamk.schedulers.summation import are_folded, fan_in, levels
from streamk.schedulers.table import rows_of_units

TILE = (64, 128, 32)


@st.composite
def cases(draw):
    sizes = [draw(st.integers(1, high)) for high in (900, 1500, 1200)]
    policy = draw(st.sampled_from(list(POLICIES)))
    splits = draw(st.none() | st.integers(1, 9)) if policy in policies.TAKE_SPLITS else None
    return *sizes, TILE, draw(st.integers(1, 150)), policy, splits


def scattered(space, workers):
    """Random cuts, dealt to random workers, in random order."""
    generator = np.random.default_rng(space.steps)
    units = []
    for tile in np.ndindex(space.tiles_m, space.tiles_n):
        inner = np.flatnonzero(generator.random(space.steps_per_tile - 1) < 0.5) + 1
        cuts = [0, *inner, space.steps_per_tile]
        units += [
            (generator.integers(workers), *tile, *cuts[i : i + 2]) for i in range(len(inner) + 1)
        ]
    return generator.permutation(units)


def run_table(s, reduction):
    """Follow the kernels' protocol, one worker at a time. Returns the K elements of each tile."""
    table = encode(s, reduction)
    slots, counters, finished = {}, Counter(), {}
    atomic = reduction == "atomic"
    for worker in range(table.workers):
        unit = Row(*table.rows[worker].tolist())
        while unit.row_end:
            corner = unit.row_begin, unit.column_begin
            total = [(corner, unit.depth_begin, unit.depth_end)]
            if unit.opens:
                slots[unit.slot] = []
                counters[unit.counter] += 1
            if unit.gathers:
                assert counters.pop(unit.first_slot) == unit.gathers + atomic, "would wait for ever"
                for slot in range(unit.first_slot, unit.first_slot + (atomic or unit.gathers)):
                    total += slots.pop(slot)
            if unit.slot < 0:
                assert corner not in finished
                finished[corner] = total
            else:
                assert unit.slot < table.slots
                assert (unit.slot in slots) == atomic
                slots[unit.slot] = slots.get(unit.slot, []) + total
                counters[unit.counter] += 1
            unit = Row(*table.rows[unit.next_row].tolist())
    assert not slots
    assert not counters
    return finished


def assert_table_is_whole(s, reduction):
    finished = run_table(s, reduction)
    assert len(finished) == s.space.tiles
    for corner, parts in finished.items():
        corners, begins, ends = zip(*sorted(parts), strict=True)
        assert set(corners) == {corner}
        assert (*begins, s.space.k) == (0, *ends)


def test_the_papers_example():
    def paper(policy):
        return schedule(384, 384, 128, tile=(128, 128, 4), workers=4, policy=policy)

    assert paper("data_parallel").efficiency == 0.75
    assert paper("split_k").efficiency == 0.9
    assert paper("stream_k").efficiency == 1
    assert paper("stream_k").steps_per_worker.tolist() == [72] * 4


@given(cases())
def test_every_step_runs_once(case):
    s = schedule(*case)
    visits = np.zeros((s.space.tiles_m, s.space.tiles_n, s.space.steps_per_tile), int)
    sharing = np.zeros((s.space.tiles_m, s.space.tiles_n, s.workers), bool)
    for unit in s.units:
        visits[unit["tile_m"], unit["tile_n"], unit["k_begin"] : unit["k_end"]] += 1
        sharing[unit["tile_m"], unit["tile_n"], unit["worker"]] = True
    assert (visits == 1).all()
    assert (s.workers_per_tile == sharing.sum(2)).all()
    assert s.steps_per_worker.sum() == visits.size


@given(cases(), st.sampled_from(["fixup", "atomic"]))
def test_tables_finish_when_workers_run_one_at_a_time(case, reduction):
    assert_table_is_whole(schedule(*case), reduction)


@given(cases(), st.sampled_from(["fixup", "atomic"]))
def test_no_policy_can_deadlock(case, reduction):
    assert_table_is_whole(schedule(*case[:5], scattered), reduction)


@given(cases())
def test_a_deal_bounds_its_partials(case):
    s = schedule(*case)
    deal = policies.deal(s.space, s.workers, *case[5:])
    assert encode(s, "fixup").slots <= deal.most_partials


@given(cases(), st.sampled_from(["stream_k", "hybrid", "hybrid_one_tile"]))
def test_streamed_shares_differ_by_at_most_one_step(case, policy):
    assert np.ptp(schedule(*case[:5], policy).steps_per_worker) <= 1


@pytest.mark.parametrize(("policy", "streamed"), [("hybrid", 11), ("hybrid_one_tile", 3)])
def test_hybrids_cut_only_the_ragged_end(policy, streamed):
    s = schedule(5 * 64, 7 * 128, 64 * 32, TILE, 8, policy)
    assert policies.deal(s.space, 8, policy, None).streamed == streamed
    assert 0 < (s.workers_per_tile > 1).sum() <= streamed
    assert schedule(4 * 64, 6 * 128, 64 * 32, TILE, 8, policy).max_workers_per_tile == 1


def test_split_k_cuts_every_tile_alike():
    s = schedule(640, 640, 12 * 32, TILE, 16, "split_k", splits=4)
    assert (s.workers_per_tile == 4).all()
    assert (s.units["k_end"] - s.units["k_begin"] == 3).all()


def test_a_gang_shares_a_panel_and_keeps_in_step():
    s = schedule(4 * 64, 9 * 128, 3200, TILE, 20, "gang")
    runs = [s.units[s.units["worker"] == worker] for worker in range(20)]
    for worker, run in enumerate(runs):
        fields = ["tile_n", "k_begin", "k_end"]
        assert run[fields].tolist() == runs[worker // 4 * 4][fields].tolist()
    assert s.efficiency == 1


@pytest.mark.parametrize("tile", [(128, 256, 64), (16, 64, 64)])
def test_many_partials_are_summed_as_a_tree(tile):
    units = schedule(1, 1, 304 * 64, tile, 304).units
    assert np.bincount(units["parent"][:-1]).max() == fan_in(tile)
    unit, depth = 0, 0
    while units["parent"][unit] >= 0:
        unit, depth = units["parent"][unit], depth + 1
    assert depth == levels(304, tile) > 1


@given(cases())
def test_the_units_of_a_flat_tile_each_get_a_slot(case):
    s = schedule(*case[:3], (128, 128, 16), *case[4:])
    table = encode(s, "fixup", sliced=True)
    rows = Row(*table.rows[rows_of_units(s)].T)
    tiles = s.units["tile_m"] * s.space.tiles_n + s.units["tile_n"]
    counts, own = np.bincount(tiles)[tiles], ~are_folded(s.units["worker"], tiles)
    sliced = rows.gathers < 0
    assert (sliced == (own & (counts >= 4) & (counts < 256))).all()
    assert (rows.gathers == -counts)[sliced].all()
    assert (rows.slot - rows.first_slot == s.units["rank"])[sliced].all()
    slots = rows.slot[own & (rows.slot >= 0)]
    assert len(set(slots)) == len(slots)
    assert table.slots <= policies.deal(s.space, s.workers, *case[5:]).most_slots


@given(cases())
def test_a_cluster_runs_in_lockstep_on_shared_panels(case):
    space, workers = IterationSpace(*case[:4]), 4 * case[4] + 8
    for cluster in filter(lambda each: each.fits(space), CLUSTERS):
        deal = policies.deal(cluster.space(space), cluster.among(workers), *case[5:])
        s = schedulers.Schedule(space, workers, "", cluster.units(space, workers, deal))
        assert_table_is_whole(s, "fixup")
        first = s.units[s.units["worker"] % cluster.size == 0]
        for rank in range(cluster.size):
            own = s.units[s.units["worker"] % cluster.size == rank]
            across, down = divmod(rank, cluster.down)
            apart = {"worker": rank, "tile_m": down, "tile_n": across, "k_begin": 0, "k_end": 0}
            assert all((own[name] == first[name] + step).all() for name, step in apart.items())


@given(cases(), st.sampled_from(["fixup", "atomic"]), st.integers(1, 3), st.booleans())
def test_a_deal_passes_the_checks_and_shares_its_table(case, reduction, batch, is_square):
    """Where M passes N within one row of tiles, the order of the tiles turns."""
    m, n, k, tile, workers, policy, splits = case
    n, workers = m if is_square else n, 4 * workers + 8
    for rows in m, m + 1, max(m - 1, 1):
        space = IterationSpace(rows, n, k, tile, batch)
        for cluster in [each for each in CLUSTERS if each.fits(space)]:
            deal = policies.deal(cluster.space(space), cluster.among(workers), policy, splits)
            s = DealtSchedule(space, workers, policy, deal, cluster)
            checked = schedulers.Schedule(space, workers, policy, s.units)
            assert (s.units == checked.units).all()
            shared, own = (encode(each, reduction, sliced=True) for each in (s, checked))
            assert np.array_equal(shared.rows, own.rows)
            assert shared[1:] == own[1:]


def test_editing_a_table_spoils_no_other():
    s = schedule(300, 300, 300)
    encode(s, "fixup").rows[:] = 0
    assert_table_is_whole(s, "fixup")


def test_a_million_units():
    s = schedule(64_000, 128_000, 4096, TILE, 132, "hybrid")
    assert len(s.units) > 1_000_000
    assert np.ptp(s.steps_per_worker) <= 1


@pytest.mark.parametrize("sizes", [(0, 5, 5), (5, 0, 5), (5, 5, 0)])
def test_an_empty_product_has_no_units(sizes):
    s = schedule(*sizes)
    assert (len(s.units), s.efficiency, s.max_workers_per_tile) == (0, 1, 0)


def test_a_policy_may_return_another_schedules_units():
    first = schedule(300, 300, 300, TILE, 7)
    assert (schedule(300, 300, 300, TILE, 7, lambda *_: first.units).units == first.units).all()


def test_a_schedule_made_directly_is_checked_too():
    with pytest.raises(ValueError, match="workers"):
        schedulers.Schedule(IterationSpace(1, 1, 1, TILE), 70000, "mine", [(65536, 0, 0, 0, 1)])


def test_a_schedule_cannot_be_edited():
    s = copy.deepcopy(schedule(300, 300, 300))
    with pytest.raises(ValueError, match="read-only"):
        s.units["worker"][0] = 1
    with pytest.raises(AttributeError):
        s.workers = 1


@pytest.mark.parametrize(
    ("units", "error", "message"),
    [
        ([(0, 0, 0, 0, 4)], ValueError, r"step 0 of tile \(0, 1\) is never run"),
        ([(0, 0, 0, 0, 4), (1, 0, 1, 0, 3)], ValueError, r"step 3 of tile \(0, 1\) is never run"),
        (
            [(0, 0, 0, 0, 4), (1, 0, 1, 0, 4), (0, 0, 0, 2, 3)],
            ValueError,
            "step 2 .* more than once",
        ),
        ([], ValueError, "never run"),
        ([(2, 0, 0, 0, 4)], ValueError, "0 <= worker < 2"),
        ([(0, 1, 0, 0, 4)], ValueError, "0 <= tile_m < 1"),
        ([(0, 0, -1, 0, 4)], ValueError, "0 <= tile_n < 2"),
        ([(0, 0, 0, 2, 2)], ValueError, "k_begin < k_end <= 4"),
        ([(0, 0, 0, 0, 5)], ValueError, "k_begin < k_end <= 4"),
        ([(0, 0, 0, 0, 4.0)], TypeError, "rows of integers"),
        ([(0, 0, 0, 4)], TypeError, "rows of integers"),
        (None, TypeError, "NoneType"),
    ],
)
def test_a_faulty_policy_is_named(units, error, message):
    with pytest.raises(error, match=message):
        schedule(64, 256, 128, TILE, 2, lambda space, workers: units)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"policy": "auto"}, ValueError, "unknown policy 'auto'.*stream_k"),
        ({"workers": 0}, ValueError, "workers"),
        ({"workers": 2.0}, TypeError, "workers"),
        ({"tile": (64, 64)}, TypeError, "tile"),
        ({"tile": (64, 0, 64)}, ValueError, "tile"),
        ({"splits": 2}, ValueError, "splits goes with"),
        ({"policy": "split_k", "splits": 0}, ValueError, "splits"),
        ({"m": -1}, ValueError, "m must"),
        ({"m": 2**30, "n": 2**30}, ValueError, "past the limit"),
        ({"m": 2**20, "k": 2**20, "policy": "split_k", "splits": 2**14}, ValueError, "the limit"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        schedule(**{"m": 64, "n": 64, "k": 64, **options})


def test_a_wave_covers_a_compact_block():
    space = IterationSpace(8192, 8192, 64, (128, 256, 64))
    rows, columns = space.tile_order(space.band(132))
    assert len(set(rows[:132])) * 128 + len(set(columns[:132])) * 256 < 4500


def test_scheduling_does_not_import_torch():
    code = f"import sys, {schedulers.__name__}, streamk.planner; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
