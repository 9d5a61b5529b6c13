"""What the planner knows about a GPU."""

from typing import Any, NamedTuple

from .dtypes import FNUZ, OCP, Dtype


class Gpu(NamedTuple):
    name: str
    arch: int | str  # NVIDIA's compute capability, as 90; or AMD's name, as "gfx942"
    sms: int
    l2_bytes: int
    bandwidth: float  # of device memory, in bytes a microsecond
    clock: float  # in cycles a microsecond

    @classmethod
    def from_properties(cls, properties: Any, is_amd: bool) -> "Gpu":
        """From `torch.cuda.get_device_properties`, whose clocks are in kHz."""
        transfers = 2 * properties.memory_clock_rate / 1000
        capability = 10 * properties.major + properties.minor
        return cls(
            properties.name,
            properties.gcnArchName.split(":")[0] if is_amd else capability,
            properties.multi_processor_count,
            properties.L2_cache_size,
            transfers * properties.memory_bus_width / 8,
            properties.clock_rate / 1000,
        )

    @property
    def is_hopper(self) -> bool:
        return self.arch == 90

    @property
    def is_amd(self) -> bool:
        return isinstance(self.arch, str)

    @property
    def has_dependent_launch(self) -> bool:
        return isinstance(self.arch, int) and self.arch >= 90

    @property
    def native_fp8(self) -> tuple[Dtype, ...]:
        """The FP8 formats that it converts and multiplies. Kernels handle the others as bits."""
        if isinstance(self.arch, int):
            return OCP if self.arch >= 89 else ()
        return {"gfx942": FNUZ, "gfx950": OCP}.get(self.arch, ())

    @property
    def sm_rate(self) -> float:
        """One SM's dense 16-bit operations a microsecond, summed in FP32."""
        return _OPERATIONS_A_CYCLE.get(self.arch, 1024) * self.clock


_OPERATIONS_A_CYCLE = {80: 2048, 90: 4096, 100: 8192, "gfx942": 2048, "gfx950": 4096}
_MIB = 2**20
H100 = Gpu("H100 SXM", 90, 132, 50 * _MIB, 3_352_320, 1980)
NAMED = {
    "h100": H100,
    "h200": Gpu("H200 SXM", 90, 132, 60 * _MIB, 4.8e6, 1980),
    "a100": Gpu("A100 SXM 80GB", 80, 108, 40 * _MIB, 2.039e6, 1410),
    "l40s": Gpu("L40S", 89, 142, 96 * _MIB, 0.864e6, 2520),
    "mi300x": Gpu("MI300X", "gfx942", 304, 32 * _MIB, 5.3e6, 2100),
}


def named(name: object) -> Gpu:
    if not isinstance(name, str) or name.lower() not in NAMED:
        raise ValueError(f"unknown gpu {name!r}; choose one of {', '.join(NAMED)}")
    return NAMED[name.lower()]
