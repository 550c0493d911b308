"""Shows what the readers and the trainer log."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def showing_progress() -> Iterator[None]:
    """On standard error."""
    log, handler = logging.getLogger("fastfm"), logging.StreamHandler(sys.stderr)
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def quietly() -> Iterator[None]:
    """Hides the trainer's lines for each epoch, and its bar."""
    log = logging.getLogger("fastfm")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
