"""Tiny chat models whose tokens are whole words. One word is a whole tool call, so random weights call tools."""

import importlib.util
from pathlib import Path

from support import saved, tiny_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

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
    return saved(tiny_model(vocab_size=size), folder)
