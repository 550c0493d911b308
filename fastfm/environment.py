"""What this installation runs on: `fastfm info`, and the label on each benchmark."""

import platform
import re
from pathlib import Path

import torch

from fastfm.ops import cpu
from fastfm.ops.backend import HAS_TRITON
from fastfm.version import __version__


def choose_device(name: str | None) -> torch.device:
    """The named device, or without a name the GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    devices = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in devices:
        raise ValueError(f"there is no device {name!r}; this machine has {', '.join(devices)}")
    return torch.device(name)


def _processor() -> str:
    # platform.processor() is empty on most Linux systems.
    listing = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", listing.read_text()) if listing.exists() else None
    return found[1] if found else platform.machine()


def describe_hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    threads = torch.get_num_threads()
    return f"{_processor()}, {threads} threads, {cpu.ISA}, torch {torch.__version__}"


def describe_installation() -> dict[str, str]:
    triton_version = "not installed"
    if HAS_TRITON:
        import triton

        triton_version = triton.__version__
    gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    gpu_backend = "triton" if HAS_TRITON else "reference, for lack of Triton"
    return {
        "fastfm": __version__,
        "python": platform.python_version(),
        "torch": torch.__version__,
        "triton": triton_version,
        "cpu": f"{_processor()}, {torch.get_num_threads()} threads",
        "cpu back end": "cpp",
        "instruction set": f"{cpu.ISA} (of {', '.join(cpu.SUPPORTED_ISAS)})",
        "gpu": ", ".join(gpus) or "none",
        "gpu back end": gpu_backend if gpus else "none",
    }
