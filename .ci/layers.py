"""Fail if an import points up the layers, or if a library is used outside the layer that wraps it."""

import ast
import sys
from pathlib import Path

# From the bottom. Modules at the top level of the package, other than these, lie under them all.
LAYERS = [
    "files",
    "storage",
    "reading",
    "torch",
    "formats",
    "ingest",
    "reports",
    "cli",
    "__main__",
    "__init__",
]
WRAPPED = {"h5py": "storage", "hdf5plugin": "storage", "click": "cli", "tqdm": "cli"}
WRAPPED |= dict.fromkeys(["fcntl", "msvcrt", "resource"], "system")


def height(name):
    return LAYERS.index(name) if name in LAYERS else -1


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.lineno, f"{'.' * node.level}{node.module}.{each.name}") for each in node.names)


def faults(package):
    for path in sorted(package.rglob("*.py")):
        layer = path.relative_to(package).parts[0].removesuffix(".py")
        for line, module in imports(path):
            top, inner, *_ = *module.split("."), ""
            if not top:
                yield f"{path}:{line}: relative imports hide the layer"
            elif top == "h5pack" and height(inner) > height(layer):
                yield f"{path}:{line}: {layer} must not import {inner}, which lies above it"
            elif WRAPPED.get(top, layer) != layer:
                yield f"{path}:{line}: only {WRAPPED[top]} may import {top}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parent.parent / "h5pack")) or None)
