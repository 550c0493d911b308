"""The step that all optimisers share. A subclass states its options, rule and state."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from fastfm.ops.checks import sum_dtype
from fastfm.ops.cpu import prefer_huge_pages
from fastfm.optim.gradients import Gradient, clipping_scale, kernels, merged_gradients, total_norm
from fastfm.optim.inputs import Settings, Update

Group = dict[str, Any]


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def number(group: Group, name: str, value: Any = None, below: float = math.inf) -> Any:
    """The group's option, or `value` in its name, if it is from 0 to under `below`."""
    value = group[name] if value is None else value
    if type(value) not in (float, int):
        if isinstance(value, Tensor) and value.numel() == 1:
            if not value.is_cpu:
                return value  # Reading it would wait for the GPU.
        elif not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, not {value!r}")
        value = float(value)
    if not 0 <= value < below:
        limit = "finite" if below == math.inf else f"under {below}"
        raise ValueError(f"{name} must be at least 0 and {limit}, not {value}")
    return value


class RowOptimizer(torch.optim.Optimizer, ABC):
    """Applies one rule to all of a dense gradient, and to just the rows of a sparse one."""

    UNSUPPORTED: ClassVar[tuple[str, ...]] = ()  # torch's options that must stay off
    STATE: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Any, defaults: Group) -> None:
        self._on_device: dict[tuple[int, torch.device], tuple[Tensor, list[Any]]] = {}
        super().__init__(params, defaults)

    @abstractmethod
    def rule(self, group: Group) -> str: ...

    @abstractmethod
    def settings(self, group: Group) -> Settings: ...

    def initial_state(self, group: Group) -> float:
        return 0.0

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._checked_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._on_device = {}
        # A state dict of torch's optimiser lacks our options.
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def check(_: object, final: dict[str, Any]) -> None:
            nonlocal state_dict
            state_dict = final  # as the user's own hooks left it
            for group in final["param_groups"]:
                self._checked_settings(self.defaults | group)

        with self.register_load_state_dict_pre_hook(check):
            super().load_state_dict(state_dict)
        # torch has cast the state to each parameter's dtype, which may be 16 bits.
        saved = (key for group in state_dict["param_groups"] for key in group["params"])
        for key, parameter in zip(saved, parameters_of(self), strict=True):
            for name, tensor in state_dict["state"].get(key, {}).items():
                if name == "step" or name in self.STATE:
                    dtype = torch.float32 if name == "step" else sum_dtype(parameter.dtype)
                    tensor = torch.as_tensor(tensor)  # SparseAdam counts in a Python int.
                    copy = _empty_state(parameter, tensor.shape, dtype).copy_(tensor)
                    self.state[parameter][name] = copy

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Everything is checked before the first weight changes."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update()
        return loss

    def refresh_device_settings(self) -> None:
        """Sends changed options to the GPU, where a captured step reads them."""
        for index, device in self._on_device:
            self._send(index, device, self._checked_settings(self.param_groups[index]))

    def graph_signature(self) -> list[object]:
        """All that a captured step depends on, but for what refresh_device_settings sends."""
        read: list[object] = [
            *(tensor for tensor, _ in self._on_device.values()),
            *(option for group in self.param_groups for option in self.settings(group)),
            *(value for state in self.state.values() for value in state.values()),
        ]
        return [
            *((self.rule(group), group["max_grad_norm"]) for group in self.param_groups),
            *((p.data_ptr(), p.requires_grad) for p in parameters_of(self)),
            *(x.data_ptr() for x in read if isinstance(x, Tensor)),
        ]

    def _checked_settings(self, group: Group) -> Settings:
        for name in ("differentiable", *self.UNSUPPORTED):
            if group[name]:
                kind = f"fastfm.optim.{type(self).__name__}"
                raise ValueError(f"{kind} does not support {name}={group[name]!r}")
        limit = group["max_grad_norm"]
        if limit is not None and not (isinstance(limit, Real) and float(limit) > 0):
            raise ValueError(f"max_grad_norm must be a number above 0, or None, not {limit!r}")
        self.initial_state(group)
        return self.settings(group)

    def _update(self) -> None:
        groups = self.param_groups
        settings = [self._checked_settings(group) for group in groups]
        clips = any(group["max_grad_norm"] for group in groups)
        gradients = merged_gradients(parameters_of(self), for_update=not clips)
        if not gradients:
            return
        scales: list[Tensor | None] = [None] * len(groups)
        if clips:
            norm = total_norm(gradients)
            scales = [
                g["max_grad_norm"] and clipping_scale(norm, g["max_grad_norm"]) for g in groups
            ]
        group_of = {id(p): index for index, group in enumerate(groups) for p in group["params"]}
        updates: dict[str, list[Update]] = {}
        strided = []
        for gradient in gradients:
            index = group_of[id(gradient.parameter)]
            update = self._plan(gradient, index, settings[index], scales[index])
            updates.setdefault(gradient.backend, []).append(update)
            if update.weight is not gradient.parameter:
                strided.append((gradient.parameter, update.weight))

        for backend, planned in updates.items():
            kernels(backend).apply(planned)
        for parameter, updated_copy in strided:
            parameter.copy_(updated_copy)
        increment_version([gradient.parameter for gradient in gradients])

    def _plan(
        self, gradient: Gradient, index: int, settings: Settings, scale: Tensor | None
    ) -> Update:
        parameter, backend, rows, values, merge = gradient
        group = self.param_groups[index]
        rule, shape = self.rule(group), parameter.shape
        dim = 1 if rows is None else values.shape[1]
        if rule == "rowwise":
            shape, row_size = shape[:1], math.prod(shape[1:])
            if rows is not None and dim != row_size:
                raise ValueError("rowwise=True needs a sparse gradient of whole rows")
            dim = row_size
        step, *state = self._state_of(parameter, shape, group) or [None]
        numbers = self._send(index, parameter.device, settings) if backend == "triton" else settings
        if scale is not None:
            scale = scale.to(parameter.device)
        return Update(
            rule, parameter.contiguous(), dim, values, rows, state, step, numbers, scale, merge
        )

    def _state_of(self, parameter: Tensor, shape: torch.Size, group: Group) -> list[Any]:
        """The step count and the tensors in STATE, if the rule has any."""
        if not self.STATE:
            return []
        state, wide = self.state[parameter], sum_dtype(parameter.dtype)
        if not state:
            state["step"] = parameter.new_zeros((), dtype=torch.float32)
            for name in self.STATE:
                state[name] = _empty_state(parameter, shape, wide).fill_(self.initial_state(group))
        device = parameter.device
        tensors = [_fitting(state, name, shape, wide, device) for name in self.STATE]
        return [_fitting(state, "step", (), torch.float32, device), *tensors]

    def _send(self, index: int, device: torch.device, settings: Settings) -> Tensor:
        if (index, device) not in self._on_device:
            tensor = torch.empty(len(settings), dtype=torch.float64, device=device)
            self._on_device[index, device] = tensor, [None] * len(settings)
        tensor, sent = self._on_device[index, device]
        for place, value in enumerate(settings):
            if isinstance(value, Tensor):
                tensor[place].copy_(value.reshape(()))
                sent[place] = None
            elif value != sent[place]:
                tensor[place].fill_(value)  # Unlike a copy from the host, this does not wait.
                sent[place] = value
        return tensor


def _empty_state(parameter: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    tensor = parameter.new_empty(shape, dtype=dtype)
    prefer_huge_pages(tensor)
    return tensor


def _fitting(
    state: dict[str, Any], name: str, shape: Any, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The tensor of that name, if the kernels may write to it as this shape and dtype."""
    tensor = state.get(name)
    if not isinstance(tensor, Tensor):
        raise ValueError(f"the optimiser's state has no {name!r}; is it another optimiser's?")
    if tensor.shape != shape:
        raise ValueError(
            f"the optimiser's {name!r} has shape {list(tensor.shape)}, not {list(shape)}"
        )
    if tensor.dtype is not dtype or tensor.device != device or not tensor.is_contiguous():
        # The model was moved or cast after the optimiser's first step.
        tensor = state[name] = tensor.to(device, dtype).contiguous()
    return tensor
