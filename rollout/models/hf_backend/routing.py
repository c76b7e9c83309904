"""Watches which experts a model's code chooses, for routing replay."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollout.models.hf_backend.meta_model import has_experts


class _LastTopK(TorchFunctionMode):
    """Keeps the result of the last `topk` that runs under it."""

    result: Any = None

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **keywords or {})
        if function.__name__ == "topk":
            self.result = result
        return result


def routing_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules in which the choice shows: the experts, or else the routers that transformers records."""
    if experts := {name: module for name, module in model.named_modules() if has_experts(module)}:
        return experts
    recorders = [(getattr(each, "_can_record_outputs", None) or {}).get("router_logits") for each in model.modules()]
    classes = {getattr(each, "target_class", each) for each in recorders if not isinstance(each, list)}
    return {name: module for name, module in model.named_modules() if type(module) in classes}


def replace_forward(module: Any, forward: Callable[..., Any], undo: ExitStack) -> None:
    """Gives one module another `forward`, until `undo` is closed."""
    undo.callback(setattr, module, "forward", module.forward)
    module.forward = forward


def watch_routes(module: nn.Module, report: Callable[[Tensor], None], undo: ExitStack) -> None:
    """Has one of the `routing_modules` report the [tokens, top_k] experts of each call, with the heaviest first."""
    forward = module.forward

    def report_in_order(weights: Tensor, expert_ids: Tensor) -> None:
        report(expert_ids.gather(-1, weights.argsort(dim=-1, descending=True)).flatten(0, -2))

    def experts(*arguments: Any, **keywords: Any) -> Any:
        _, expert_ids, weights = (*arguments, *keywords.values())[:3]
        report_in_order(weights, expert_ids)
        return forward(*arguments, **keywords)

    def router(*arguments: Any, **keywords: Any) -> Any:
        with _LastTopK() as last:
            output = forward(*arguments, **keywords)
        if last.result is not None:
            report_in_order(*last.result)
        return output

    replace_forward(module, experts if has_experts(module) else router, undo)
