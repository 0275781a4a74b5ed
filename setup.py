"""Builds the C++ kernels where there is a compiler. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the stable ABI in 3.11, so from there on one build serves every later Python.
STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "h5pack.native._kernels",
    sources=sorted(glob("h5pack/native/*.cpp")),
    depends=sorted(glob("h5pack/native/*.hpp")),
    language="c++",
    extra_compile_args=["-std=c++17", "-O3"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE else [],
    py_limited_api=STABLE,
    optional=True,
)
extensions, options = [kernels], {"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE else {}

# MSVC cannot build the kernels, so Windows gets them only from MinGW's GCC.
if sys.platform == "win32":
    target = subprocess.run(f"{os.getenv('CC', 'gcc')} -dumpmachine", shell=True, capture_output=True).stdout
    if target.strip() != b"x86_64-w64-mingw32":
        extensions = []
    options["build_ext"] = {"compiler": "mingw32"}
    kernels.extra_compile_args += ["-DMS_WIN64", "-Wa,-muse-unaligned-vector-move"]
    kernels.extra_link_args = ["-static"]
    kernels.libraries = ["python3"] if STABLE else []

setup(ext_modules=extensions, options=options)
