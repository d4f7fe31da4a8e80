"""Builds the native kernels, once for each instruction set. The rest is in pyproject.toml."""

import copy
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("src/warmturn/kernels/csrc")
# Bit-identity rests on -ffp-contract=off and -fno-fast-math: see vec.h.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-ffp-contract=off", "-fno-fast-math", "-fno-math-errno"]
FLAGS += ["-fno-wrapv", "-fvisibility=hidden", "-pthread"]
VARIANTS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = [*VARIANTS["avx2"], "-mavx512f", "-mavx512dq", "-mavx512bw"]
    VARIANTS["avx512_vnni"] = [*VARIANTS["avx512"], "-mavx512vnni"]
    VARIANTS["avx512_bf16"] = [*VARIANTS["avx512_vnni"], "-mavx512bf16"]
DOT_PRODUCTS = ["-march=armv8.2-a+dotprod"]
if platform.machine() == "aarch64":  # This is Linux's name. macOS has them in its baseline.
    VARIANTS["dotprod"] = DOT_PRODUCTS


class BuildVariants(build_ext):
    """Builds the variants side by side."""

    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or True
        self.force = True  # a library left by an earlier build may be newer than changed sources

    def build_extension(self, extension):
        """Each variant gets its own folder, since their object files have the same names."""
        own = copy.copy(self)
        own.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(own, extension)


if __name__ == "__main__":
    digest = runpy.run_path(str(SOURCES.with_name("sources.py")))["source_digest"](SOURCES)
    setup(
        # The kernels use nothing of Python's, so one wheel serves every version of it.
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
        cmdclass={"build_ext": BuildVariants},
        ext_modules=[
            # Plain libraries for ctypes. Without a compiler the package installs without them.
            Extension(
                f"warmturn.kernels._{name}",
                sorted(map(str, SOURCES.glob("*.c"))),
                depends=sorted(map(str, SOURCES.glob("*.h"))),
                define_macros=[("SOURCE_DIGEST", f"{digest}LL")],
                extra_compile_args=FLAGS + flags,
                extra_link_args=["-pthread"],
                libraries=["m"],
                py_limited_api=True,
                optional=True,
            )
            for name, flags in VARIANTS.items()
        ],
    )
