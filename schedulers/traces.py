"""A trace: when each unit of a schedule ran. On disk it is a Chrome trace, which Perfetto opens."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .coverage import FIELDS
from .drafts import drafting
from .schedules import Schedule
from .space import checked_space
from .table import check_reduction

MOMENTS = ("begin", "multiplied", "gathered", "end")
TIMES = np.dtype([(name, np.float64) for name in MOMENTS])
_FORMAT = 1


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Trace:
    """`times` has a row for each of `schedule.units`, in microseconds from the first `begin`.

    A unit's main loop runs from `begin` to `multiplied`. Until `gathered` it waits for partials and
    adds them. Until `end` it runs the epilogue, or publishes its own partial.
    """

    schedule: Schedule
    times: NDArray[Any]
    device: str
    reduction: str

    def __init__(
        self, schedule: Schedule, times: ArrayLike, device: str, reduction: str = "fixup"
    ) -> None:
        """`times` is a row of the four moments for each unit, or a structured array of them."""
        check_reduction(reduction)
        given = np.asarray(times)
        if given.dtype.names:
            given = np.stack([given[name] for name in MOMENTS], axis=-1)
        shape = len(schedule.units), len(MOMENTS)
        if given.shape != shape and (given.size or shape[0]):
            raise ValueError(f"times must have shape {shape}, a row a unit, not {given.shape}")
        rows = np.array(given, np.float64, order="C").reshape(shape)
        ordered = np.isfinite(rows).all(axis=1) & (np.diff(rows) >= 0).all(axis=1)
        if not ordered.all():
            unit = int(ordered.argmin())
            raise ValueError(f"the times of unit {unit}, {rows[unit].tolist()}, are not in order")
        rows -= rows.min(initial=np.inf)
        rows.flags.writeable = False
        moments = rows.view(TIMES)[:, 0]
        vars(self).update(schedule=schedule, times=moments, device=str(device), reduction=reduction)

    def __repr__(self) -> str:
        return f"<Trace of {self.schedule!r}: {self.duration:.1f} us on {self.device}>"

    @property
    def duration(self) -> float:
        """From the first unit's start to the last one's end."""
        return float(self.times["end"].max(initial=0))

    def save(self, path: str | os.PathLike[str]) -> None:
        schedule, space = self.schedule, self.schedule.space
        whole = {
            "format": _FORMAT,
            "device": self.device,
            "shape": [space.m, space.n, space.k],
            "tile": space.tile,
            **({"batch": space.batch, "ends": space.ends} if space.is_stack else {}),
            "workers": schedule.workers,
            "policy": schedule.policy,
            "reduction": self.reduction,
            "units": schedule.units[list(FIELDS)].tolist(),
            "times": self.times.tolist(),
        }
        with drafting(Path(path)) as draft:
            draft.write_text(json.dumps({"traceEvents": list(self._events()), "streamk": whole}))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Trace":
        try:
            whole = json.loads(Path(path).read_bytes())["streamk"]
            if whole["format"] != _FORMAT:
                raise ValueError(f"it has format {whole['format']!r}, and this reads {_FORMAT}")
            m, n, k = whole["shape"]
            space = checked_space(
                m, n, k, whole["tile"], whole.get("batch", 1), whole.get("ends", ())
            )
            schedule = Schedule(space, whole["workers"], str(whole["policy"]), whole["units"])
            return cls(schedule, whole["times"], whole["device"], whole["reduction"])
        except KeyError as error:
            raise ValueError(f"{path} is not a trace of streamk's: it lacks {error}") from error
        except (TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a trace of streamk's: {error}") from error

    def _events(self) -> Iterator[dict[str, Any]]:
        """A thread for each worker, and a slice for each part of a unit that took time."""
        units = self.schedule.units
        title = f"{self.schedule.policy} on {self.device}"
        yield {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}
        for worker in np.unique(units["worker"]).tolist():
            name = {"name": f"worker {worker}, thread"}  # Perfetto adds the number
            yield {"ph": "M", "pid": 1, "tid": worker + 2, "name": "thread_name", "args": name}
        rows = zip(units[[*FIELDS, "parent"]].tolist(), self.times.tolist(), strict=True)
        for (worker, tile_m, tile_n, k_begin, k_end, parent), moments in rows:
            about = {"tile": f"({tile_m}, {tile_n})", "steps": f"{k_begin} to {k_end}"}
            parts = "main loop", "wait", "publish" if parent >= 0 else "epilogue"
            for part, start, end in zip(parts, moments, moments[1:], strict=False):
                if end > start:
                    span = {"ts": round(start, 3), "dur": round(round(end, 3) - round(start, 3), 3)}
                    yield {
                        "ph": "X",
                        "pid": 1,
                        "tid": worker + 2,
                        "name": part,
                        "args": about,
                    } | span
