"""Prints the installed PyTorch's folder, version and prefix as a CMake list, or exits with 1.

Nothing is imported from it: that takes seconds, and needs its dependencies on the path.
"""

import importlib.util
import runpy
import sys
from pathlib import Path


def main() -> int:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        return 1
    folder = Path(spec.origin).parent
    version = runpy.run_path(str(folder / "version.py"))["__version__"]
    # A wheel holds libtorch itself. Conda's package links to the environment's.
    library = folder / "lib" / "libc10.so"
    prefix = library.resolve().parent.parent if library.is_symlink() else folder
    if not (prefix / "include" / "ATen").is_dir():
        prefix = folder
    print(folder, version, prefix, sep=";")
    return 0


if __name__ == "__main__":
    sys.exit(main())
