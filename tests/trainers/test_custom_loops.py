"""The helpers for custom loops, against transformers and real chat templates."""

import asyncio
import subprocess
import sys

import pytest
import torch
from support import EOS, PROMPTS, SMOL, VOCAB, true_distributions
from support.word_models import TEMPLATES, word_tokenizer
from transformers import AutoTokenizer

from rollout import InvalidRequest, InvalidState, Sample, SamplingParams
from rollout.protocol.outputs import RoutedExperts
from trainer_bridge import AsyncRolloutClient
from trainer_bridge.batches import packed, padded, token_logprobs
from trainer_bridge.episodes import Episode, run_episodes
from trainer_bridge.parity import check_parity

ENDINGS = {"smollm2": "<|im_end|>", "qwen2_5": "<|im_end|>", "qwen3": "<|im_end|>", "llama3_1": "<|eot_id|>"}
ENDINGS |= {"mistral_nemo": "</s>", "tinyllama": "</s>"}
OPENING = [{"role": "user", "content": "What is 3 + 4?"}]
AGAIN = [{"role": "user", "content": "Are you sure?"}]
SETTINGS = [{}, {"temperature": 0}, {"temperature": 0.7, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.4}]


def test_importing_the_package_loads_neither_torch_nor_trl():
    code = "import sys, trainer_bridge.episodes; assert not {'torch', 'trl', 'transformers'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", code], check=True)


def sample_of(prompt_ids, token_ids, **fields):
    per_token = {"logprobs": [-0.5] * len(token_ids), "weight_versions": [3] * len(token_ids)}
    return Sample(
        request_id="", prompt_index=0, seed=0, prompt_ids=prompt_ids, token_ids=token_ids, **per_token | fields
    )


def test_the_layout_of_a_batch():
    samples = [sample_of([5, 6], [7]), sample_of([8], [9, 10, 11]), sample_of([4], [])]
    rows, row = padded(samples, pad_id=99), packed(samples)
    assert rows.input_ids.tolist() == [[5, 6, 7, 99], [8, 9, 10, 11], [4, 99, 99, 99]]
    assert rows.attention_mask.tolist() == [[1, 1, 1, 0], [1, 1, 1, 1], [1, 0, 0, 0]]
    assert rows.weight_versions.tolist() == [[-1, -1, 3, -1], [-1, 3, 3, 3], [-1] * 4]
    assert torch.equal(rows.loss_mask, rows.weight_versions == 3) and torch.equal(rows.logprobs, rows.loss_mask * -0.5)
    assert row.position_ids.tolist() == [[0, 1, 2, 0, 1, 2, 3, 0]] and row.cu_seqlens.tolist() == [0, 3, 7, 8]
    assert row.sample_index.tolist() == [[0, 0, 0, 1, 1, 1, 1, 2]]
    for name in ("input_ids", "position_ids", "loss_mask", "logprobs", "weight_versions", "sample_index"):
        assert torch.equal(getattr(row, name)[0], getattr(rows, name)[rows.attention_mask])


def test_a_batch_has_the_kept_ids_end_to_end_and_as_rows():
    batch = packed(
        [sample_of([5], [7, 8], sampling_mask=[[7], [1, 2, 8]]), sample_of([5], [4], sampling_mask=[[3, 4]])]
    )
    assert (batch.kept_ids.tolist(), batch.kept_counts.tolist()) == ([7, 1, 2, 8, 3, 4], [1, 3, 2])
    assert batch.sampling_mask.tolist() == [[7, 7, 7], [1, 2, 8], [3, 4, 3]]


@pytest.mark.parametrize("layout", [padded, packed])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_trainer_logprobs_and_gradients_are_those_of_each_sample_alone(client, model, layout, settings):
    params = SamplingParams(n=2, max_tokens=9, stop_token_ids=range(40), seed=0, return_sampling_mask=True, **settings)
    samples = client.generate(PROMPTS, params)
    batch = layout(samples)
    logprobs = token_logprobs(model, batch, params)
    truth = [true_distributions(model, s, params)[range(len(s.token_ids)), s.token_ids] for s in samples]
    torch.testing.assert_close(logprobs[batch.loss_mask], torch.cat(truth), atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs, batch.logprobs, atol=1e-3, rtol=0)
    weight = model.model.norm.weight
    alone = sum(token_logprobs(model, padded([sample]), params).sum() for sample in samples)
    torch.testing.assert_close(*(torch.autograd.grad(x, weight) for x in (logprobs.sum(), alone)), atol=1e-3, rtol=0)


def test_batches_that_would_mislead_are_refused(model):
    plain = sample_of([5], [6])
    with pytest.raises(InvalidRequest, match="return_sampling_mask"):
        token_logprobs(model, padded([plain]), SamplingParams(top_k=3))
    with pytest.raises(InvalidRequest, match=r"samples\[1\] failed.*no room"):
        packed([plain, sample_of([5], [], error="no room")])
    partly_masked = padded([plain, sample_of([5], [6], sampling_mask=[[6]])])
    with pytest.raises(InvalidRequest, match="return_sampling_mask"):
        token_logprobs(model, partly_masked, SamplingParams(top_k=3))
    with pytest.raises(InvalidRequest, match="Only some"):
        _ = partly_masked.sampling_mask


def test_parity_tells_the_served_model_from_another(client, model, other):
    model.train().model.norm.eval()
    same = check_parity(client, model)
    assert same.mean <= same.max < 1e-3 and (same.tokens, same.versions) == (64, [0])
    assert model.training and not model.model.norm.training
    assert check_parity(client, model, PROMPTS, SamplingParams(max_tokens=5, top_p=0.8, temperature=0.6)).max < 1e-3
    assert (
        check_parity(client, model, PROMPTS, SamplingParams(max_tokens=5, top_k=3, unfiltered_logprobs=True)).max < 1e-3
    )
    assert check_parity(client, other).mean > 0.1


@pytest.fixture(scope="module")
def smol_tokenizer():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.add_tokens(["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>", "</s>"], special_tokens=True)
    return tokenizer


@pytest.fixture(params=ENDINGS)
def tokenizer(request, smol_tokenizer):
    smol_tokenizer.chat_template = (TEMPLATES / f"{request.param}.jinja").read_text()
    smol_tokenizer.eos_token = ENDINGS[request.param]
    return smol_tokenizer


def say(episode, tokenizer, text, finish_reason="stop"):
    """A token for each character, which no tokenizer would choose."""
    ids = [id for character in text for id in tokenizer.encode(character)]
    ids += [tokenizer.eos_token_id] * (finish_reason == "stop")
    episode.add_sample(sample_of(episode.next_prompt, ids, text=text, finish_reason=finish_reason))
    return ids


@pytest.mark.parametrize("finish_reason", ["stop", "length"])
def test_an_episode_reads_as_its_template_and_keeps_the_drawn_ids(tokenizer, finish_reason):
    episode, drawn = Episode(tokenizer, OPENING), []
    for text in ("Seven", "Yes, seven", "Still seven"):
        drawn += say(episode, tokenizer, text, finish_reason)
        episode.add_messages(AGAIN)
        whole = tokenizer.apply_chat_template(episode.messages, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(episode.next_prompt) == whole
    batch = padded([episode])
    assert batch.input_ids[batch.loss_mask].tolist() == drawn
    assert torch.equal(batch.weight_versions == 3, batch.loss_mask)


@pytest.mark.parametrize("tokenizer", ["qwen2_5", "qwen3"], indirect=True)
def test_tool_results_read_as_the_template_shows_them(tokenizer):
    tools = [{"type": "function", "function": {"name": "add", "parameters": {}}}]
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "add", "arguments": {"a": 3}}}]}
    results = [{"role": "tool", "content": "7"}, {"role": "tool", "content": "8"}]
    episode = Episode(tokenizer, OPENING, tools=tools)
    say(episode, tokenizer, '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call>')
    episode.add_messages(results)
    whole = tokenizer.apply_chat_template([*OPENING, call, *results], tools, add_generation_prompt=True, tokenize=False)
    assert tokenizer.decode(episode.next_prompt) == whole


@pytest.mark.parametrize("tokenizer", ["qwen3"], indirect=True)
def test_a_turn_that_stops_at_a_special_tag_still_gets_its_ending(tokenizer):
    tag = tokenizer.convert_tokens_to_ids("</s>")
    for fields in ({"text": "", "stop_reason": "</s>"}, {"text": "</s>", "stop_reason": tag}):
        episode = Episode(tokenizer, OPENING)
        episode.add_sample(sample_of(episode.next_prompt, [tag], finish_reason="stop", **fields))
        episode.add_messages(AGAIN)
        assert "</s><|im_end|>\n<|im_start|>user" in tokenizer.decode(episode.next_prompt)


@pytest.mark.parametrize("tokenizer", ["mistral_nemo"], indirect=True)
def test_a_system_message_that_the_template_shows_only_before_a_user_s_is_kept(tokenizer):
    episode = Episode(tokenizer, [{"role": "system", "content": "Be brief"}, *OPENING])
    say(episode, tokenizer, "Seven")
    episode.add_messages(AGAIN)
    assert tokenizer.decode(episode.next_prompt).startswith(tokenizer.bos_token + "[INST]Be brief")


@pytest.mark.parametrize("tokenizer", ["qwen3"], indirect=True)
def test_reasoning_stays_although_the_template_drops_it(tokenizer):
    episode = Episode(tokenizer, OPENING)
    say(episode, tokenizer, "<think>\nHmm", "abort")
    say(episode, tokenizer, "\n</think>\n\nSeven")
    episode.add_messages(AGAIN)
    assert "Hmm" not in tokenizer.apply_chat_template(episode.messages, tokenize=False) and len(episode.turns) == 1
    assert "Hmm\n</think>\n\nSeven<|im_end|>\n<|im_start|>user\nAre" in tokenizer.decode(episode.next_prompt)


@pytest.mark.parametrize("tokenizer", ["qwen3"], indirect=True)
def test_routes_are_those_of_the_last_sample_which_cover_all_turns(tokenizer):
    episode = Episode(tokenizer, OPENING)
    for _ in range(2):
        routes = RoutedExperts(1, 1, 1, bytearray(len(episode.next_prompt)))
        episode.add_sample(sample_of(episode.next_prompt, [9], routed_experts=routes))
    assert len(episode.routed_experts.numpy()) == len(episode.next_prompt) - 1


@pytest.mark.parametrize("tokenizer", ["qwen3", "tinyllama"], indirect=True)
def test_an_episode_refuses_what_would_corrupt_it(tokenizer):
    episode = Episode(tokenizer, OPENING)
    with pytest.raises(InvalidState, match="model's turn"):
        episode.add_messages(AGAIN)
    with pytest.raises(InvalidRequest, match="next_prompt"):
        episode.add_sample(sample_of([5], [6]))
    say(episode, tokenizer, "Seven")
    with pytest.raises(InvalidRequest, match="shows nothing"):
        episode.add_messages([{"role": "environment", "content": "7"}])


def test_episodes_run_at_their_own_pace_and_match_the_trainer(client, model):
    tokenizer = word_tokenizer(VOCAB)
    params = SamplingParams(max_tokens=5, top_k=20, seed=0, return_sampling_mask=True)
    episodes = [Episode(tokenizer, OPENING) for _ in range(4)]
    assert tokenizer.eos_token_id == EOS

    async def environment(episode):
        if episode is episodes[0]:  # would never end if turns were taken in step
            while len(episodes[1].turns) < 3:
                await asyncio.sleep(0.01)
        if episode is episodes[3]:
            return [{"role": "tool", "content": "w9 " * 5000}]
        return None if episode is episodes[2] else [{"role": "tool", "content": "w7"}]

    async def play():
        async with AsyncRolloutClient(client.url) as engine, asyncio.timeout(60):
            await run_episodes(engine, episodes, environment, params, max_turns=3)

    asyncio.run(play())
    assert [len(episode.turns) for episode in episodes] == [3, 3, 1, 1] and episodes[3].finish_reason == "length"
    assert episodes[0].token_ids != episodes[1].token_ids and len(episodes[3].token_ids) <= 5
    batch = packed(episodes)
    torch.testing.assert_close(token_logprobs(model, batch, params), batch.logprobs, atol=1e-3, rtol=0)
