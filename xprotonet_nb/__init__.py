"""Explainable chest X-ray diagnosis with XProtoNet. Every other module is exported from a notebook in `nbs/`."""

import os
import warnings
from importlib import import_module
from typing import Any

__version__ = "0.4.0"

# Nothing is to report to any host, and these libraries do unless they are told before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

# Idle OpenMP threads spin for long by default, which starves the working ones on a busy machine.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # A brief spin bridges the gap between two operations

# fastai triggers this on import, and nobody who uses this package can act on it.
warnings.filterwarnings("ignore", message="`torch.jit.script` is (deprecated|not supported)")

# Each is imported at its first use, since `--help` and prediction on a CPU run without torch.
# The API reference opens with them, in this order.
_MODULES = {
    "load_model": "inference",
    "read_image": "data.images",
    "read_data": "data.tables",
    "make_phantoms": "data.phantoms",
    "train_run": "experiments.runs",
    "RunSettings": "experiments.runs",
    "cxr_dataloaders": "data.loaders",
    "xprotonet_learner": "learner",
    "evaluate_run": "validation",
    "compare_runs": "validation",
    "calibrate_run": "validation",
    "audit_model": "audit",
    "publish_run": "publish",
    "InputError": "utils",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_MODULES])
