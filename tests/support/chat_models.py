"""Byte-level tokenizers with the real chat templates that TRL ships, and with each family's tags and EOS tokens."""

import functools
from typing import NamedTuple

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.word_models import TEMPLATES


class Family(NamedTuple):
    """Tokens, apart by spaces. The first EOS ends an answer, and the last ends a call."""

    eos: str
    special: str
    plain: str = ""


QWEN = Family("<|im_end|>", "<|im_start|>", "<think> </think> <tool_call> </tool_call>")
FAMILIES = {
    "qwen": QWEN,
    "llama": Family("<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"),
    "gptoss": Family("<|return|> <|call|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>"),
    "gemma": Family(
        "<turn|> <|tool_response>", '<|turn> <|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|>'
    ),
    "glm": Family(
        "<|user|> <|observation|>",
        "<|assistant|> <|system|> <|endoftext|>",
        f"{QWEN.plain} <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
}


def family_of(template):
    return next(family for name, family in FAMILIES.items() if template.startswith(name))


@functools.cache
def chat_tokenizer(template, words=()):
    """`template` names one of TRL's. Each of `words` becomes one token."""
    family = family_of(template)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<bos>", *family.eos.split(), *family.special.split()])
    core.add_tokens([*family.plain.split(), *words])
    text = (TEMPLATES / f"{template}.jinja").read_text()
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=text, bos_token="<bos>", eos_token=family.eos.split()[0]
    )
