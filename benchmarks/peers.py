"""Finds and installs the peers. They claim the same device slot, so each has its own environment."""

import shutil
import subprocess
import venv
from pathlib import Path

REQUIREMENTS = {
    "torchtpu": ["torch==2.13.0", "torch-tpu==0.2.0", "xla-cpu-pjrt==0.0.1", "numpy", "transformers"],
    "torchxla": ["torch==2.9.0", "torch-xla==2.9.0", "numpy", "transformers"],
    "jax": ["jax==0.10.2", "xla-cpu-pjrt==0.0.1"],
}


def python(folder: Path, peer: str) -> Path:
    return folder / peer / "bin" / "python"


def install(folder: Path, peer: str) -> bool:
    """Returns whether it worked. A new environment that failed is removed, lest it pass for installed."""
    is_new = not (folder / peer).exists()
    if not python(folder, peer).exists():
        venv.create(folder / peer, symlinks=True, with_pip=True)
    pip = subprocess.run([python(folder, peer), "-m", "pip", "install", *REQUIREMENTS[peer]], check=False)
    if pip.returncode != 0 and is_new:
        shutil.rmtree(folder / peer)
    return pip.returncode == 0
