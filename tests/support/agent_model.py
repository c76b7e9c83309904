"""A tiny model that reasons, and then calls a tool or answers, with Qwen3's template.

Each token makes a few others likely, and the layers before the head shift their odds with the whole context. Neither
its reasoning nor its calls are spelt as the tokenizer and the template would spell them.
"""

import json

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.families import build
from support.word_models import TEMPLATES

ADD, MULTIPLY = ('{"name":"add","arguments":{"a":3,"b":4}}', '{"arguments":{"b":4,"a":3},"name":"multiply"}')
FOLLOWERS = {
    "\n": ["<think>"],
    "<think>": ["a", "o"],
    "a": ["h"],
    "o": ["h"],
    "h": ["</think>"],
    "</think>": ["<tool_call>", "7", "9"],
    "<tool_call>": [ADD, MULTIPLY],
    ADD: ["</tool_call>"],
    MULTIPLY: ["</tool_call>"],
    "</tool_call>": ["<|im_end|>"],
    "7": ["<|im_end|>"],
    "9": ["<|im_end|>"],
}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}, "required": ["a", "b"]}
FUNCTIONS = {"add": lambda a, b: a + b, "multiply": lambda a, b: a * b}
CHAT_TOOLS = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in FUNCTIONS]
QUESTION = {"role": "user", "content": "What is 3 + 4?"}


def agent_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    template = (TEMPLATES / "qwen3.jinja").read_text()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, eos_token="<|im_end|>")
    tokenizer.add_tokens(["<|im_start|>"], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>", "ah", "oh", ADD, MULTIPLY])
    tools = tokenizer.apply_chat_template([QUESTION], tools=CHAT_TOOLS, tokenize=False)
    tokenizer.add_tokens([line for line in tools.splitlines() if len(line) > 40] + [json.dumps(SCHEMA)])  # for speed
    return tokenizer


@torch.no_grad()
def agent_model(seed=0):
    tokenizer = agent_tokenizer()
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id}
    model = build("qwen3_moe", seed=seed, tie_word_embeddings=False, moe_intermediate_size=24, **ids)
    embeddings = model.model.embed_tokens.weight.mul_(100)
    logits = torch.zeros(len(FOLLOWERS), len(tokenizer))
    for row, followers in zip(logits, FOLLOWERS.values(), strict=True):
        row[[tokenizer.encode(follower)[0] for follower in followers]] = 24
    hidden = model.model.norm(embeddings[[tokenizer.encode(token)[0] for token in FOLLOWERS]])
    head = model.lm_head.weight  # it stays random in the directions that only the context moves
    head += (torch.linalg.pinv(hidden) @ (logits - hidden @ head.T)).T
    return model
