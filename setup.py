"""Builds the C++ kernels where there is a compiler. Everything else is in pyproject.toml."""

import sys
import sysconfig
from glob import glob

from setuptools import Extension, setup

# The buffer protocol joined the stable ABI in 3.11, so from there on one build serves every later Python.
STABLE = sys.version_info >= (3, 11) and not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "h5pack.native._kernels",
            sources=sorted(glob("h5pack/native/*.cpp")),
            depends=sorted(glob("h5pack/native/*.hpp")),
            language="c++",
            extra_compile_args=["-std=c++17", "-O3"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if STABLE else [],
            py_limited_api=STABLE,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE else {},
)
