"""Whether the machine has an NVIDIA GPU, whatever torch makes of it."""

import os
import shutil
import subprocess
from pathlib import Path


def has_nvidia_gpu() -> bool:
    """False if the user has hidden them all. A broken driver leaves only device files, and WSL has only nvidia-smi."""
    if os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1"):
        return False
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    tool = shutil.which("nvidia-smi")
    return bool(tool and subprocess.run([tool, "-L"], capture_output=True, check=False).stdout.startswith(b"GPU"))
