"""Builds the C++ kernels once for each instruction set, as separate modules.

Separate modules keep each build's symbols apart, so no AVX-512 code can leak into the baseline.
"""

import os
import sysconfig
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import Extension, setup

AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mbmi2"]
ISA_FLAGS: dict[str, list[str]] = {"baseline": []}
if sysconfig.get_platform().endswith("x86_64"):
    ISA_FLAGS["avx2"] = AVX2
    ISA_FLAGS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# csrc/pair_sum.h says why contraction is off.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-Wall", "-Wextra"]
LINK_FLAGS = []
if os.environ.get("FASTFM_SANITIZE"):
    LINK_FLAGS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    FLAGS += [*LINK_FLAGS, "-O1", "-g1"]


class BuildEachIsa(build_ext):
    """The modules share their sources, so each needs its own folder of object files."""

    def build_extension(self, ext: Extension) -> None:
        shared = self.build_temp
        self.build_temp = os.path.join(shared, ext.name)
        super().build_extension(ext)
        self.build_temp = shared


def extension(name: str, folder: str, flags: list[str]) -> Extension:
    return Pybind11Extension(
        f"fastfm.{name}",
        sorted(glob(f"{folder}/*.cpp")),
        depends=sorted(glob(f"{folder}/*.h")),
        cxx_std=17,
        define_macros=[("FASTFM_MODULE", name)],
        extra_compile_args=FLAGS + flags,
        extra_link_args=LINK_FLAGS,
    )


ParallelCompile("FASTFM_BUILD_JOBS").install()
setup(
    cmdclass={"build_ext": BuildEachIsa},
    ext_modules=[
        *(extension(f"_cpu_{isa}", "csrc", flags) for isa, flags in ISA_FLAGS.items()),
        extension("_keys", "csrc/keys", []),
    ],
)
