"""Imports the peers that cannot simply be imported. The tests use this too."""

import sys
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

STUBS = {
    # On import it starts a thread that asks the network for a version. That keeps the stub.
    "deepctr_torch": ["requests"],
    # Its layers import these, which only its preparation of data files uses.
    "fuxictr": ["polars", "ray", "ray.data", "ray.data.datasource.filename_provider"],
}


def import_peer(name: str) -> ModuleType:
    stubs = STUBS.get(name.partition(".")[0], [])
    real = {stub: sys.modules[stub] for stub in stubs if stub in sys.modules}
    sys.modules.update({stub: MagicMock() for stub in stubs})
    try:
        return import_module(name)
    finally:
        for stub in stubs:
            del sys.modules[stub]
        sys.modules.update(real)
