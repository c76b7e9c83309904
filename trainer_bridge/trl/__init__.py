"""Generation for TRL's GRPOTrainer and RLOOTrainer."""

from collections.abc import Callable
from typing import Any

import trl

from rollout import InvalidRequest
from rollout.frontend.chat_template import needs_special_tokens, render_chat, tokenizer_of
from trainer_bridge.client import RolloutClient
from trainer_bridge.trl.backend import Backend
from trainer_bridge.trl.settings import check_importance_sampling

__all__ = ["Backend", "attach", "rollout_func"]

_SERIES = "1.21."  # `attach` takes the place of TRL's vLLM backend, whose interface is private


class _BothModes(str):
    """A `vllm_mode` that gets from TRL's tool loop what each of its two modes alone would not.

    In server mode all processes make the same calls, also those that have no tool turns left. In co-located mode a
    tool result that would overflow the engine's context is dropped.
    """

    def __eq__(self, other: object) -> bool:
        return other in ("server", "colocate")

    __hash__ = str.__hash__


def attach(trainer: Any, client: RolloutClient | None = None, **options: Any) -> Backend:
    """Makes `trainer` generate with `client`, or with a co-located engine that has these options of `Engine`.

    Every process of the job calls this. The co-located engine starts at the first generation.
    """
    if not trl.__version__.startswith(_SERIES):
        raise InvalidRequest(f"attach needs TRL {_SERIES}x, not {trl.__version__}. rollout_func needs no one version")
    if not isinstance(trainer, trl.GRPOTrainer | trl.RLOOTrainer):
        raise InvalidRequest(f"attach takes a GRPOTrainer or an RLOOTrainer, not a {type(trainer).__name__}")
    if trainer.use_vllm:
        raise InvalidRequest("This trainer already has an engine. Build it with use_vllm=False, and attach once")
    corrects = getattr(trainer, "vllm_importance_sampling_correction", False)
    if corrects:
        check_importance_sampling(trainer)
    backend = Backend(trainer, client, options, with_masks=corrects)
    trainer.vllm_generation = backend
    trainer.use_vllm = True
    trainer.vllm_mode = _BothModes("server")
    trainer._last_loaded_step = -1
    return backend


def rollout_func(client: RolloutClient | None = None, **options: Any) -> Callable[[list[Any], Any], dict[str, Any]]:
    """Returns a function for TRL's public hook, `GRPOTrainer(rollout_func=...)`, which has no importance sampling."""
    backends: dict[Any, Backend] = {}

    def generate(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        if trainer.tools or trainer.use_vllm:
            raise InvalidRequest("rollout_func cannot go with tools, use_vllm or attach. Use attach alone")
        if trainer not in backends:
            backends[trainer] = Backend(trainer, client, options, with_masks=False)
        prompt_ids = [_prompt_ids(trainer, prompt) for prompt in prompts]
        completions = backends[trainer].complete(prompt_ids)
        backends[trainer].sleep()
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [completion.token_ids for completion in completions],
            "logprobs": [completion.logprobs for completion in completions],
        }

    return generate


def _prompt_ids(trainer: Any, prompt: Any) -> list[int]:
    tokenizer = tokenizer_of(trainer.processing_class)
    if isinstance(prompt, str):
        return list(tokenizer.encode(prompt, add_special_tokens=needs_special_tokens(tokenizer, prompt)))
    # GRPOTrainer starts a new turn even after an assistant's message.
    template_kwargs = trainer.args.chat_template_kwargs or {}
    chat = render_chat(tokenizer, prompt, add_generation_prompt=True, **template_kwargs)
    return list(tokenizer.encode(chat, add_special_tokens=False))
