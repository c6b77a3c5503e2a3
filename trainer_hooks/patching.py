"""Puts wrappers into torch so that `torch.compile` neither compiles them nor builds other graphs for them."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import guard

Function = TypeVar("Function", bound=Callable[..., Any])

is_being_traced = torch.compiler.is_dynamo_compiling
"""Dynamo folds this to True, so a wrapper that starts by testing it adds nothing to a graph."""


def hide_from_compiler(function: Function) -> Function:
    """What `torch.compiler.disable` does for one frame, without the 1.6 s that importing Dynamo takes."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def hide_guard() -> None:
    hide_from_compiler(guard.tell)
    guard.state.swap_compiler = torch._C._dynamo.eval_frame.set_eval_frame


def wrap(owner: Any, name: str, make_wrapper: Callable[[Any], Callable[..., Any]]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(hide_from_compiler(make_wrapper(original))))
