"""Optimisers that take dense and sparse gradients, and touch only the rows in a sparse one."""

from fastfm.optim.clip import clip_grad_norm_
from fastfm.optim.rules import SGD, Adagrad, Adam

__all__ = ["SGD", "Adagrad", "Adam", "clip_grad_norm_"]
