"""The machine's limits, as limits.c measures them."""

import subprocess
from pathlib import Path
from typing import NamedTuple


class Limits(NamedTuple):
    """What the machine does in a second: the bytes that it reads, and three kinds of products."""

    bandwidth: float
    floats: float
    small_codes: float  # Integer multiply-adds, for codes of up to 6 bits.
    byte_codes: float

    def __str__(self):
        bandwidth, floats, small_codes, byte_codes = (rate / 1e9 for rate in self)
        return (
            f"{bandwidth:.1f} GB/s, and G multiply-adds/s of {floats:.0f} in float32, "
            f"{small_codes:.0f} for codes of up to 6 bits and {byte_codes:.0f} for 8 bits"
        )


def measure(work, threads):
    """Builds the program in the folder `work`, and runs it."""
    source = Path(__file__).with_name("limits.c")
    program = work / "limits"
    flags = ["-O2", "-march=native", "-ffp-contract=fast", "-pthread"]
    subprocess.run(["cc", *flags, source, "-o", program], check=True)
    return Limits(*map(float, subprocess.check_output([program, str(threads)]).split()))


def highest(measurements):
    """The best of each limit, since a busy host can only lower a measurement."""
    return Limits(*map(max, zip(*measurements, strict=True)))
