"""Words samples as the results of SGLang's /generate."""

import base64
import itertools
import math
import re
from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from rollout.protocol.masks import SamplingMask
from rollout.protocol.outputs import RoutedExperts, Sample
from rollout.protocol.sync_commands import Schema
from rollout.server.compat.generation import Generation, Output
from rollout.server.compat.sglang.generate_body import GenerateBody
from rollout.server.compat.sglang.state import sglang_of
from rollout.server.state import ServerState

LogprobEntry = tuple[float | None, int, str | None]  # a logprob, its token's id, and on request its text


def _finish_reason(sample: Sample) -> dict[str, Any] | None:
    match sample.finish_reason:
        case "stop":
            return {"type": "stop", "matched": sample.stop_reason}
        case "length":
            return {"type": "length", "length": len(sample.token_ids)}
        case "abort":
            return {"type": "abort", "message": "Aborted", "status_code": None, "err_type": None}
        case "error":
            return {"type": "abort", "message": sample.error, "status_code": 400, "err_type": "SampleError"}
    return None


def _sampling_mask_lists(sample: Sample, start: int) -> dict[str, list[Any]]:
    """Returns the tokens that the filters kept at each position from `start`, and each drawn one's logprob there."""
    token_ids = sample.token_ids[start:]
    logprobs_in_mask = [0.0] * len(token_ids)
    if sample.sampling_mask:
        masks = sample.sampling_mask[start:]
        tops = (sample.top_logprobs or [])[start:]
        for offset, (mask, top) in enumerate(zip(masks, tops, strict=False)):
            lowest = min(top.values())  # a kept token that is not among the top ties with the last of them
            kept_probability = sum(math.exp(top.get(token_id, lowest)) for token_id in mask)
            logprobs_in_mask[offset] = sample.logprobs[start + offset] - math.log(kept_probability)
    else:
        masks = [[token_id] for token_id in token_ids]
    return {"output_token_sampling_mask": masks, "output_token_sampling_logprobs": logprobs_in_mask}


def _nucleus_fields(mask: SamplingMask) -> dict[str, str]:
    token_ids, offsets = mask.numpy()
    return {"top_p_token_ids": _base64_int32(token_ids), "top_p_token_offsets": _base64_int32(offsets)}


def _base64_int32(values: npt.ArrayLike) -> str:
    return base64.b64encode(np.asarray(values, "<i4").tobytes()).decode()


def _layers_from_weight_names(schema: Schema) -> tuple[int, list[int]]:
    """Returns the number of layers, and the indices of the MoE layers.

    It matches weight names, because neither `Schema` nor `Status` says which layers have experts, and both are on the
    wire. A family that names its weights otherwise needs a field there.
    """
    num_layers = sum(name.endswith(".input_layernorm.weight") for name in schema.shapes)
    matches = (re.search(r"layers\.(\d+)\..*experts", name) for name in schema.wholes)
    moe_layers = {int(match[1]) for match in matches if match}
    return num_layers, sorted(moe_layers)


def _routed_experts(routed: RoutedExperts, schema: Schema) -> str:
    """Encodes the experts' ids as SGLang does: with a row for every layer, and zeros for the dense ones."""
    num_layers, moe_layers = _layers_from_weight_names(schema)
    topk_ids = routed.numpy()  # [tokens, MoE layers, top_k]
    padded = np.zeros((len(topk_ids), num_layers, routed.chosen), np.int32)
    padded[:, moe_layers] = topk_ids
    return _base64_int32(padded)


async def _served_version_name(state: ServerState) -> str:
    sglang = sglang_of(state)
    # A server that is stopping takes no commands, but must still answer with the other samples of the batch.
    status = state.engine.last_status if state.engine.stopping else await sglang.updates.status()
    assert status
    return sglang.version_names[status.version]


class _EncodedLists:
    """Owns the JSON of one sample's growing lists, so that a cumulative chunk encodes only what is new in it."""

    def __init__(self) -> None:
        self.num_tokens = 0  # that the lists cover
        self.lists: dict[str, msgspec.Raw] = {}

    def extend(self, name: str, values: list[Any]) -> None:
        earlier = memoryview(self.lists.get(name, b"[]"))
        encoded = msgspec.json.encode(values)
        if len(earlier) == len(b"[]"):
            self.lists[name] = msgspec.Raw(encoded)
        elif values:
            self.lists[name] = msgspec.Raw(b",".join([earlier[:-1], encoded[1:]]))


class ResultBuilder:
    """Words the samples of one generation, whole or in cumulative chunks. The call's handler drives it."""

    def __init__(self, state: ServerState, body: GenerateBody, generation: Generation) -> None:
        self._state = state
        self._body = body
        self._generation = generation
        self._encoded: dict[int, _EncodedLists] = {}  # of the unfinished samples that have had a chunk, by index

    async def whole(self) -> list[dict[str, Any]]:
        return list(await self._results(range(len(self._generation.outputs)), with_index=False))

    async def chunks(self, with_index: bool) -> AsyncIterator[Iterator[dict[str, Any]]]:
        async for deltas in self._generation.deltas():
            yield await self._results([delta.index for delta in deltas], with_index)

    async def _results(self, indices: Sequence[int], with_index: bool) -> Iterator[dict[str, Any]]:
        served_version = ""
        if not all(self._generation.outputs[index].sample.token_ids for index in indices):
            served_version = await _served_version_name(self._state)
        return (self._result(index, served_version, with_index) for index in indices)

    def _result(self, index: int, served_version: str, with_index: bool) -> dict[str, Any]:
        """Words all that one sample has so far. One that has no tokens shows `served_version`."""
        output = self._generation.outputs[index]
        sample = output.sample
        sampling = self._body.sampling_of(sample.prompt_index)
        spans = self._generation.version_spans(index)
        version_name = spans[-1]["version"] if spans else served_version
        if sampling.max_new_tokens == 0 and sample.token_ids:  # only the prompt's scores are wanted
            sample.truncate(0)
            sample.text = ""
            sample.finish_reason = "length"
            spans = []
        meta_info: dict[str, Any] = {
            "id": sample.request_id,
            "finish_reason": _finish_reason(sample),
            "cached_tokens": 0,
            "prompt_tokens": len(output.first_sibling.prompt_ids),
            "completion_tokens": len(sample.token_ids),
            "weight_version": version_name,
            "weight_versions": spans,
            **self._lists(index),
        }
        if sample.routed_experts and sample.finish_reason:
            meta_info["routed_experts"] = _routed_experts(sample.routed_experts, self._state.schema)
        if self._body.return_sampling_mask:
            meta_info["output_token_sampling_mask_length"] = len(sample.token_ids)
        if sampling.custom_params.return_top_p_token_ids and sample.sampling_mask is not None:
            meta_info |= _nucleus_fields(sample.sampling_mask)
        result = {"text": sample.text, "output_ids": meta_info.pop("output_ids"), "meta_info": meta_info}
        if with_index:
            result["index"] = index
        return result

    def _lists(self, index: int) -> dict[str, msgspec.Raw]:
        """Returns a sample's lists that have an entry for each token, in JSON."""
        output = self._generation.outputs[index]
        encoded = self._encoded.pop(index, None) or _EncodedLists()
        for name, values in self._lists_from(output, encoded.num_tokens).items():
            encoded.extend(name, values)
        encoded.num_tokens = len(output.sample.token_ids)
        if not output.sample.finish_reason:
            self._encoded[index] = encoded
        return encoded.lists

    def _lists_from(self, output: Output, start: int) -> dict[str, list[Any]]:
        """Returns the entries for the output tokens from `start` on. Those for the prompt come with the first."""
        body = self._body
        sample = output.sample
        token_ids = sample.token_ids[start:]
        lists: dict[str, list[Any]] = {"output_ids": token_ids}
        if body.return_logprob:
            lists["input_token_logprobs"] = [] if start else self._prompt_entries(output.first_sibling)
            lists["output_token_logprobs"] = self._entries(sample.logprobs[start:], token_ids)
        if body.return_logprob and body.top_logprobs_num:
            tops = (sample.top_logprobs or [])[start:]
            lists["input_top_logprobs"] = [] if start else self._prompt_top_entries(output.first_sibling)
            lists["output_top_logprobs"] = [self._entries(top.values(), top)[: body.top_logprobs_num] for top in tops]
        if sample.entropy is not None:
            lists["output_token_entropy"] = sample.entropy[start:]
        if sample.loss_mask is not None:
            lists["output_token_loss_mask"] = sample.loss_mask[start:]
        if body.return_sampling_mask:
            lists |= _sampling_mask_lists(sample, start)
        return lists

    def _prompt_entries(self, first_sibling: Sample) -> list[LogprobEntry]:
        start = self._body.logprob_start_len
        prompt_logprobs = first_sibling.prompt_logprobs or []
        return self._entries(prompt_logprobs[start:], first_sibling.prompt_ids[start : len(prompt_logprobs)])

    def _prompt_top_entries(self, first_sibling: Sample) -> list[list[LogprobEntry] | None]:
        tops = (first_sibling.prompt_top_logprobs or [])[self._body.logprob_start_len :]
        return [self._entries(top.values(), top) if top else None for top in tops]

    def _entries(self, logprobs: Iterable[float | None], token_ids: Collection[int]) -> list[LogprobEntry]:
        tokenizer = self._state.tokenizer
        texts: Iterable[str | None] = itertools.repeat(None, len(token_ids))
        if tokenizer and self._body.return_text_in_logprobs:
            texts = map(tokenizer.vocabulary.spellings.__getitem__, token_ids)
        return list(zip(logprobs, token_ids, texts, strict=True))
