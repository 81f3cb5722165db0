"""Builds the simulated GPU, and runs a command in which every Python process that imports torch has it.

python -m tests.simulated_gpu [--gpus N] COMMAND ...
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import os
import subprocess
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]


def build():
    """The library, which is compiled once for each source and torch."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    version = importlib.metadata.version("torch")
    if (torch / "lib/libtorch_cuda.so").exists():
        raise SystemExit(f"The simulated GPU needs a CPU build of torch, and {version} in {torch} is built for CUDA.")
    source = HERE / "device.cpp"
    digest = hashlib.sha256(f"{torch} {version}".encode() + source.read_bytes()).hexdigest()[:16]
    library = ROOT / ".simulated_gpu_cache" / f"{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        options = ["-std=c++20", "-O1", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", f"-isystem{torch}/include"]
        linking = [f"-L{torch}/lib", "-ltorch_cpu", "-lc10", f"-Wl,-rpath,{torch}/lib"]
        subprocess.run(["g++", *options, source, "-o", unfinished, *linking], check=True)
        unfinished.rename(library)
    return library


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("command", nargs=argparse.PARSER)
    options = parser.parse_args()
    paths = filter(None, [str(HERE / "startup"), os.environ.get("PYTHONPATH"), str(ROOT)])
    os.environ.update(
        SIMULATED_GPUS=str(options.gpus), SIMULATED_GPU_LIBRARY=str(build()), PYTHONPATH=os.pathsep.join(paths)
    )
    os.execvp(options.command[0], options.command)


if __name__ == "__main__":
    main()
