"""Turns a `Generate` into a checked `TokenizedRequest` for each prompt."""

import asyncio
import itertools
import secrets
from collections.abc import Collection
from typing import Annotated, Any

import msgspec

from rollout.frontend.constraint_builder import ConstraintBuilder
from rollout.frontend.tokenizer import Tokenizer
from rollout.protocol.commands import Generate, Group, Prompt
from rollout.protocol.errors import InvalidRequest
from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import ModelInfo, Sample
from rollout.protocol.requests import SampleState, TokenizedRequest
from rollout.protocol.sampling_params import RANGES, SamplingParams, checked_number, sample_seed
from rollout.protocol.scoring import scoring_params

_MAX_PROMPTS_ON_LOOP = 64  # more, or any text, would hold up the event loop, and so go to a thread


def _needs_tokenizer(prompt: Prompt) -> bool:
    """Returns whether a prompt is a string or a list of chat messages."""
    return isinstance(prompt, str) or (isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict))


def _has_requested_fields(sample: Sample, params: SamplingParams) -> bool:
    """Returns whether a sample has the optional outputs that `params` asks for, for all its tokens, and no others."""
    length = len(sample.token_ids)
    return (
        len(sample.top_logprobs or ()) == (length if params.top_logprobs else 0)
        and len(sample.entropy or ()) == (length if params.return_entropy else 0)
        and len(sample.loss_mask or ()) == (length if params.may_force_tokens else 0)
        and len(sample.sampling_mask or ()) == (length if params.returns_mask else 0)
        and bool(sample.routed_experts) == bool(length and params.return_routed_experts)
    )


class InputProcessor:
    """Checks prompts and parameters against the model, tokenises, and derives seeds. It keeps no state of a call."""

    def __init__(self, info: ModelInfo, tokenizer: Tokenizer | None, eos_ids: Collection[int] = ()) -> None:
        self.constraints = ConstraintBuilder(tokenizer)
        self._eos_ids = eos_ids
        self._vocab_size = info.vocab_size
        token_id: Any = Annotated[int, msgspec.Meta(ge=0, lt=info.vocab_size)]
        self._ids_type = list[token_id]
        self._max_model_len = info.max_model_len
        self._lowered_limit_error = info.lowered_limit_error
        self._num_moe_layers = info.mixture_layers
        self._tokenizer = tokenizer
        if tokenizer:
            tokenizer.max_model_len = info.max_model_len

    async def process(self, command: Generate) -> list[TokenizedRequest]:
        is_large = len(command.prompts) > _MAX_PROMPTS_ON_LOOP or any(map(_needs_tokenizer, command.prompts))
        if is_large or any(params.may_force_tokens for params in command.all_params):
            return await asyncio.to_thread(self._process, command)
        return self._process(command)

    def stop_ids(self, params: SamplingParams) -> set[int]:
        """Returns the tokens that end a sample."""
        return {*(params.stop_token_ids or ()), *(() if params.ignore_eos else self._eos_ids)}

    def _process(self, command: Generate) -> list[TokenizedRequest]:
        self._check_command(command)
        request_ids = command.request_ids
        if request_ids is None:
            request_ids = [secrets.token_hex(8) for _ in command.prompts]

        requests = []
        prompt_ids: list[int] = []
        last_source = None
        for index, (prompt, request_id) in enumerate(zip(command.prompts, request_ids, strict=True)):
            params = command.params_of(index)
            if command.scored_ids is not None:
                requests.append(self._scoring_request(request_id, index, prompt, command.scored_ids[index], params))
                continue
            if isinstance(prompt, Group):
                requests.append(self._resumed_request(request_id, index, prompt, params))
                continue
            source = (prompt, params.tools, params.chat_template_kwargs, params.add_special_tokens)
            if source != last_source:  # trainers repeat a prompt for each of its samples
                prompt_ids = self._prompt_ids(index, prompt, params)
                last_source = source
            seed_index = 0 if isinstance(command.params, list) else index
            seeds = (sample_seed(params.seed, seed_index, sibling) for sibling in range(params.n))
            requests.append(TokenizedRequest.from_seeds(request_id, index, prompt_ids, params, seeds))
        for request in requests:
            params = request.params
            if params.min_tokens or params.may_force_tokens:
                request.constraint = self.constraints.build(request.prompt_ids, params, self.stop_ids(params))
        return requests

    def _check_command(self, command: Generate) -> None:
        count = len(command.prompts)
        for name in ("params", "request_ids", "scored_ids"):
            given = getattr(command, name)
            if isinstance(given, list) and len(given) != count:
                raise InvalidRequest(f"{name} has {len(given)} entries for {count} prompts")
        distinct_params = set(command.params) if isinstance(command.params, list) else [command.params]
        for params in distinct_params if command.prompts else ():
            self._check_params(params if command.scored_ids is None else scoring_params(params))

    def _check_params(self, params: SamplingParams) -> None:
        if params.stop:
            self._require_tokenizer("stop")
        if params.return_routed_experts and not self._num_moe_layers:
            raise InvalidRequest("return_routed_experts needs a mixture of experts of a native family")
        self._checked_ids("stop_token_ids", params.stop_token_ids)
        self._checked_ids("logit_bias's ids", list(params.logit_bias or ()))

    def _prompt_ids(self, index: int, prompt: Any, params: SamplingParams) -> list[int]:
        ids = prompt
        if prompt and _needs_tokenizer(prompt):
            ids = self._require_tokenizer(f"prompts[{index}]").encode(index, prompt, params)
        if not ids:
            raise InvalidRequest(f"prompts[{index}] is empty")
        return self._checked_ids(f"prompts[{index}]", ids)

    def _scoring_request(
        self, request_id: str, index: int, prompt: Prompt, token_ids: list[int], params: SamplingParams
    ) -> TokenizedRequest:
        """Returns a request that scores `token_ids`. Its prompt is a `Group` if a pool or a retry has sent it."""
        where = f"sequences[{index}]"
        given = prompt.samples[0].prompt_ids if isinstance(prompt, Group) else prompt
        prompt_ids = self._checked_ids(f"The prompt_ids of {where}", given)  # type: ignore[arg-type]
        if not prompt_ids:
            raise InvalidRequest(f"{where} has no prompt_ids. A text's first token has no logprob, so put it there")
        length = len(prompt_ids) + len(token_ids)
        if length > self._max_model_len:
            problem = f"{where} has {length} tokens with its prompt, and max_model_len is {self._max_model_len}"
            raise InvalidRequest(f"{problem}. {self._lowered_limit_error}" if self._lowered_limit_error else problem)
        request = TokenizedRequest.from_seeds(request_id, index, prompt_ids, scoring_params(params), seeds=[0])
        request.scored_ids = self._checked_ids(f"The token_ids of {where}", token_ids)
        return request

    def _resumed_request(self, request_id: str, index: int, group: Group, params: SamplingParams) -> TokenizedRequest:
        """Returns a request in which the group's aborted and unfinished samples go on, and the others stay finished."""
        prompt_ids = self._prompt_ids(index, group.samples[0].prompt_ids, params)
        request = TokenizedRequest(request_id, index, prompt_ids, params, samples=[])
        for sample in group.samples:
            if sample.prompt_ids and sample.prompt_ids != prompt_ids:
                raise InvalidRequest(f"prompts[{index}] has samples of different prompts")
            self._check_earlier_output(f"in prompts[{index}]", sample, len(prompt_ids))
            goes_on = sample.finish_reason in (None, "abort")
            lengths_match = len(sample.token_ids) == len(sample.logprobs) == len(sample.weight_versions)
            if not lengths_match or (goes_on and not _has_requested_fields(sample, params)):
                raise InvalidRequest(
                    f"prompts[{index}] has a sample whose lists do not match its tokens. Resume samples unchanged, "
                    "with the top_logprobs, the return_* settings and the constraints that they began with"
                )
            state = SampleState.from_sample(sample)
            if goes_on:
                state.output.finish_reason = None
            request.samples.append(state)
        request.add_requested_fields()
        return request

    def _check_earlier_output(self, where: str, sample: Sample, prompt_length: int) -> None:
        self._checked_ids(f"The token_ids {where}", sample.token_ids)
        self._checked_ids(f"The top_logprobs {where}", list(itertools.chain(*sample.top_logprobs or ())))
        if sample.sampling_mask is not None:
            sample.sampling_mask = SamplingMask.of(sample.sampling_mask)
            self._check_mask(where, sample.sampling_mask)
        for name, numbers in (("seed", [sample.seed]), ("weight_versions", set(sample.weight_versions))):
            for number in numbers:
                checked_number(f"The {name} {where}", number, int, *RANGES["seed"][1:])
        if routed := sample.routed_experts:
            size = (prompt_length + len(sample.token_ids) - 1) * routed.position_bytes
            fits_tokens = size > 0 and len(routed.data) == size
            fits_model = routed.layers > 0 and routed.layers == self._num_moe_layers
            if not (fits_tokens and fits_model):
                raise InvalidRequest(f"The routed_experts {where} do not fit its tokens and this model's layers")

    def _check_mask(self, where: str, mask: SamplingMask) -> None:
        if not mask.is_consistent:
            raise InvalidRequest(f"The sampling_mask {where} has ends that do not fit its data")
        kept_ids, _ = mask.numpy()
        if kept_ids.size:
            self._checked_ids(f"The sampling_mask {where}", [int(kept_ids.min()), int(kept_ids.max())])

    def _checked_ids(self, what: str, ids: Collection[int] | None) -> list[int]:
        """Returns a copy of the ids, or raises unless each is a token of the model."""
        if not ids:
            return []
        try:
            return msgspec.convert(ids, self._ids_type)
        except msgspec.ValidationError:
            raise InvalidRequest(f"{what} must be token ids from 0 to {self._vocab_size - 1}") from None

    def _require_tokenizer(self, what: str) -> Tokenizer:
        if not self._tokenizer:
            raise InvalidRequest(f"{what} needs a tokenizer, and the model has none. Set the `tokenizer` option")
        return self._tokenizer
