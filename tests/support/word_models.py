"""Tiny chat models whose tokens are whole words. One word is a whole tool call, so random weights call tools."""

import importlib.util
import itertools
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaTokenizer, PreTrainedTokenizerFast

from support import saved, tiny_model

TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 3, "b": 4}}\n</tool_call>'
WORDS = ["?", "<|im_start|>", "<|im_end|>", "<pad>", CALL, "user", "assistant", "7"]


def word_tokenizer(size):
    words = WORDS + [f"w{id}" for id in range(len(WORDS), size)]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>", "pad_token": "<pad>"}
    template = (TEMPLATES / "qwen3.jinja").read_text()
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def word_model_folder(folder, size=16):
    word_tokenizer(size).save_pretrained(folder)
    model = tiny_model(vocab_size=size)
    model.lm_head.weight.data[WORDS.index(CALL)] *= 0.1  # a middling logit everywhere, so that any seed draws calls
    return saved(model, folder)


def piece_tokenizer():
    """SentencePiece as Llama 2 has it: a BOS, a space that is dropped at the start, and byte fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁i", "▁is", "▁red", "▁and", "▁▁"]
    vocab = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("▁", "i"), ("▁i", "s")], add_bos_token=True)
    tokenizer.add_tokens(["<think>"], special_tokens=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %}{{ mood }}"
    return tokenizer


@torch.no_grad()
def reciting_model(chain, **config):
    """A model whose likeliest token after each one of `chain` is the next."""
    model = tiny_model(tie_word_embeddings=False, **config)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.lm_head.weight.zero_()
    for token, following in itertools.pairwise(chain):
        model.lm_head.weight[following] = 10 * model.model.embed_tokens.weight[token]
    return model
