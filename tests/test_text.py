"""Text and stop strings, with a real tokenizer."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMOL, bits, saved, tiny_model
from transformers import AutoTokenizer
from word_models import word_tokenizer

from rollout import Engine, InvalidRequest, SamplingParams
from rollout.engine.sources import folder_of
from rollout.engine.text import Text, TextStream

PADDED_VOCAB = 60_000


@pytest.fixture(scope="module")
def text():
    return Text(folder_of(SMOL), trust_remote_code=False)


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    folder = saved(tiny_model(vocab_size=PADDED_VOCAB), tmp_path_factory.mktemp("wordy"))
    with Engine(folder, device="cpu", tokenizer=SMOL) as engine:
        yield engine


@given(st.lists(st.integers(0, 400) | st.integers(0, PADDED_VOCAB), max_size=30))
def test_streamed_text_is_the_whole_decode_even_for_broken_characters(text, ids):
    stream = TextStream(text, ())
    assert "".join(map(stream.push, ids)) + stream.flush() == text.decode(ids)


@given(st.text("ab 世界🙂\n", max_size=30), st.lists(st.text("ab 世🙂\n", min_size=1, max_size=3), max_size=3))
def test_a_stop_string_ends_the_text_at_the_token_that_completes_it(text, content, stops):
    ids, stream, shown = text.encode(0, content), TextStream(text, tuple(stops)), ""
    for count, token in enumerate(ids, 1):
        shown += stream.push(token)
        decoded = text.decode(ids[:count])
        found = [decoded.index(stop) for stop in stops if stop in decoded]
        assert stream.stopped == bool(found)
        if found:
            assert shown + stream.flush() == decoded[: min(found)]
            return
    assert shown + stream.flush() == content


def test_a_stop_string_trims_every_list_alike(wordy):
    settings = {"max_tokens": 40, "seed": 0, "top_k": 9, "top_logprobs": 2, "return_sampling_mask": True}
    (whole,) = wordy.generate(["Once"], SamplingParams(**settings))
    stop = whole.text[50:62]
    params = SamplingParams(stop=stop, **settings)
    (cut,) = wordy.generate(["Once"], params)
    count = len(cut.token_ids)
    assert (cut.finish_reason, cut.text) == ("stop", whole.text[: whole.text.index(stop)])
    assert bits([cut]) == [(whole.token_ids[:count], whole.logprobs[:count])] and count < 40
    assert len(cut.weight_versions) == len(cut.top_logprobs) == len(cut.sampling_mask) == count
    assert "".join(delta.text for delta in wordy.stream(["Once"], params)) == cut.text


def test_ids_beyond_the_tokenizer_are_accepted_as_they_are_drawn(wordy):
    (sample,) = wordy.generate(["Once"], SamplingParams(max_tokens=60, seed=0))
    assert max(sample.token_ids) >= len(AutoTokenizer.from_pretrained(SMOL))
    assert wordy.generate([sample.token_ids], SamplingParams(max_tokens=1))[0].finish_reason == "length"


@pytest.mark.parametrize(
    "prompt", ["", [{"role": "user", "text": "hi"}], [{"role": "user", "content": "a"}, 5]], ids=str
)
def test_a_bad_text_prompt_is_named(wordy, prompt):
    with pytest.raises(InvalidRequest, match=r"prompts\[1\]"):
        wordy.generate(["fine", prompt])


def test_no_message_is_lost_in_a_template(tmp_path):
    tokenizer = word_tokenizer(16)
    tokenizer.save_pretrained(tmp_path)
    text, question = Text(tmp_path, trust_remote_code=False), {"role": "user", "content": "w9\nw10"}
    parts = [{"type": "text", "text": "w9"}, {"type": "text", "text": "w10"}]
    expected = tokenizer.apply_chat_template([question], add_generation_prompt=True)["input_ids"]
    assert text.encode(0, [question | {"content": parts}]) == expected
    assert 11 in text.encode(0, [{"role": "system", "content": "w11"}, question])
    for bad, named in (({"role": "human"}, "human"), ({"content": [{"type": "image_url"}]}, "image_url")):
        with pytest.raises(InvalidRequest, match=named):
            text.encode(0, [question, question | bad])
