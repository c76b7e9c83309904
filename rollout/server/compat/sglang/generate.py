"""SGLang's /generate."""

import secrets

import msgspec
from aiohttp import web

from rollout.protocol.codec import Failed
from rollout.protocol.errors import Failure, InvalidRequest
from rollout.protocol.sampling_params import MAX_TOP_LOGPROBS, SamplingParams
from rollout.server.compat.body import read_body
from rollout.server.compat.generation import generate_command, is_batch, start_generation
from rollout.server.compat.sglang.control import check_query
from rollout.server.compat.sglang.generate_body import GenerateBody, Sampling
from rollout.server.compat.sglang.results import ResultBuilder
from rollout.server.compat.sse import send_events
from rollout.server.route import Route, json_reply
from rollout.server.state import state_of


def _sampling_params(body: GenerateBody, sampling: Sampling) -> SamplingParams:
    """Translates one prompt's settings, and refuses those that cannot go together."""
    scores_prompt = body.return_logprob and body.logprob_start_len >= 0
    num_top_logprobs = body.top_logprobs_num if body.return_logprob else 0
    returns_nucleus = sampling.custom_params.return_top_p_token_ids
    if sampling.top_k == 0:
        raise InvalidRequest("top_k must be -1, which is off, or at least 1")
    if sampling.max_new_tokens is not None and sampling.min_new_tokens > sampling.max_new_tokens:
        raise InvalidRequest("min_new_tokens must not be above max_new_tokens")
    if scores_prompt and body.stream and sampling.n > 1:
        raise InvalidRequest("logprob_start_len must be -1 in a stream with n above 1")
    if body.return_sampling_mask and sampling.temperature:
        if not 0 < sampling.top_k <= MAX_TOP_LOGPROBS:
            raise InvalidRequest(f"return_sampling_mask needs a top_k from 1 to {MAX_TOP_LOGPROBS}")
        num_top_logprobs = max(num_top_logprobs, sampling.top_k)  # to work out the logprobs within the mask
    if sampling.ignore_eos:  # in SGLang it turns off every stop token
        sampling = msgspec.structs.replace(sampling, stop_token_ids=[])
    return sampling.sampling_params(
        max_tokens=1 if sampling.max_new_tokens == 0 else sampling.max_new_tokens,
        min_tokens=sampling.min_new_tokens,
        seed=sampling.sampling_seed,
        add_special_tokens=body.add_special_tokens,
        include_stop_str_in_output=sampling.no_stop_trim,
        top_logprobs=num_top_logprobs,
        prompt_logprobs=scores_prompt,
        prompt_top_logprobs=body.top_logprobs_num if scores_prompt else 0,
        prompt_logprobs_start=body.logprob_start_len + 1 if scores_prompt else 0,  # SGLang's first entry has no logprob
        unfiltered_logprobs=not returns_nucleus,
        return_sampling_mask=(returns_nucleus or body.return_sampling_mask) and sampling.temperature > 0,
        return_entropy=body.return_entropy,
        return_routed_experts=body.return_routed_experts,
    )


def _error_event(failure: Failure, _status: int) -> Failed:
    return Failed(failure)


async def sglang_generate(request: web.Request) -> web.StreamResponse:
    """Answers with one result, with a list for a batch or several samples, or with a stream of results."""
    check_query(request)
    body = await read_body(request, GenerateBody)
    state = await state_of(request)
    if (body.text is None) == (body.input_ids is None):
        raise InvalidRequest("Give either input_ids or text")
    prompt_field = "input_ids" if body.text is None else "text"
    given = getattr(body, prompt_field)
    has_batch = is_batch(given)
    prompts = given if has_batch else [given]
    for name, values in (("rid", body.rid), ("sampling_params", body.sampling_params)):
        if isinstance(values, list) and len(values) != len(prompts):
            raise InvalidRequest(f"{name} has {len(values)} entries for {len(prompts)} prompts")
    params: SamplingParams | list[SamplingParams]
    if isinstance(body.sampling_params, list):
        params = [_sampling_params(body, sampling) for sampling in body.sampling_params]
    else:
        params = _sampling_params(body, body.sampling_params)
    command = generate_command(prompts, params, body.rid or secrets.token_hex(16), body.stream)

    async with start_generation(state, command, prompt_field) as generation:
        is_list = has_batch or len(generation.outputs) > 1
        if not has_batch:
            generation.refuse_long_prompts(state.info)
        builder = ResultBuilder(state, body, generation)
        if body.stream:
            return await send_events(request, builder.chunks(with_index=is_list), _error_event)
        await generation.finish()
        results = await builder.whole()
        return json_reply(results if is_list else results[0])


# The native dialect has this path too. shared_routes.py chooses between them.
GENERATE_ROUTE = Route("POST", "/generate", sglang_generate, "api", GenerateBody, generates=True)
