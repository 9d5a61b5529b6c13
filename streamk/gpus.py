"""What the planner knows about a GPU."""

from typing import Any, NamedTuple


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    sms: int
    l2_bytes: int
    bandwidth: float  # of device memory, in bytes a microsecond
    clock: float  # in cycles a microsecond

    @classmethod
    def from_properties(cls, properties: Any) -> "Gpu":
        """From `torch.cuda.get_device_properties`, whose clocks are in kHz."""
        transfers = 2 * properties.memory_clock_rate / 1000
        return cls(
            properties.name,
            (properties.major, properties.minor),
            properties.multi_processor_count,
            properties.L2_cache_size,
            transfers * properties.memory_bus_width / 8,
            properties.clock_rate / 1000,
        )

    @property
    def is_hopper(self) -> bool:
        return self.capability == (9, 0)

    @property
    def sm_rate(self) -> float:
        """One SM's dense 16-bit operations a microsecond, summed in FP32."""
        per_cycle = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192}.get(self.capability, 1024)
        return per_cycle * self.clock


_MIB = 2**20
H100 = Gpu("H100 SXM", (9, 0), 132, 50 * _MIB, 3_352_320, 1980)
NAMED = {
    "h100": H100,
    "h200": Gpu("H200 SXM", (9, 0), 132, 60 * _MIB, 4.8e6, 1980),
    "a100": Gpu("A100 SXM 80GB", (8, 0), 108, 40 * _MIB, 2.039e6, 1410),
    "l40s": Gpu("L40S", (8, 9), 142, 96 * _MIB, 0.864e6, 2520),
}


def named(name: object) -> Gpu:
    if not isinstance(name, str) or name.lower() not in NAMED:
        raise ValueError(f"unknown gpu {name!r}; choose one of {', '.join(NAMED)}")
    return NAMED[name.lower()]
