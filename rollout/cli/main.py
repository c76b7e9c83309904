"""The commands and their flags. Each imports what it needs when it runs, so `--help` is instant."""

import os
import sys
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer import Argument, Option

from rollout.cli.engine_flags import ENGINE_FLAGS, with_engine_flags
from rollout.protocol.codec import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, MAX_QUEUE
from rollout.protocol.errors import RolloutError
from rollout.protocol.recordings import MAX_RECORDED_BYTES

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Model = Annotated[str, Argument(help="A Hugging Face hub id, or a folder.")]


def _sglang(meaning: str, *names: str) -> Any:
    """Declares a flag that exists so that SGLang's command lines work."""
    return Option(*names, help=meaning, rich_help_panel="As SGLang spells them")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("rollout-engine"))
        raise typer.Exit


def _hide_keys() -> None:
    """Runs the command again with its keys in the environment, since every user can read a command line."""
    variables = {"--api-key": API_KEY_VARIABLE, "--admin-key": ADMIN_KEY_VARIABLE}
    kept = []
    keys = {}
    words = iter(sys.orig_argv[1:])
    for word in words:
        flag, equals, value = word.partition("=")
        if flag in variables:
            keys[variables[flag]] = value if equals else next(words, "")
        else:
            kept.append(word)
    if keys:
        os.execve(sys.executable, [sys.executable, *kept], os.environ | keys)


@app.callback()
def rollout(_: Annotated[bool, Option("--version", callback=_show_version, help="Show the version.")] = False) -> None:
    """The generation engine for RL post-training of language models."""


@app.command()
@with_engine_flags(*ENGINE_FLAGS, before="served_model_name", aliases=True)
def serve(
    context: typer.Context,
    model: Annotated[str | None, Argument(help="A Hugging Face hub id, or a folder.")] = None,
    host: Annotated[str, Option(help="Off loopback it needs an API key or a trusted network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 picks a free one.")] = 30000,
    api_key: Annotated[str | None, Option(envvar=API_KEY_VARIABLE, help="Guards every route but /health.")] = None,
    admin_key: Annotated[str | None, Option(envvar=ADMIN_KEY_VARIABLE, help="Guards weights and lifecycle.")] = None,
    trusted_network: Annotated[
        list[str] | None, Option(metavar="CIDR", help="Addresses that need no key, on any route. May be repeated.")
    ] = None,
    max_queue: Annotated[int, Option(min=1, help="Samples in open requests, above which new ones wait.")] = MAX_QUEUE,
    max_recorded_bytes: Annotated[
        int, Option(min=1, help="Memory of all open recordings, above which their requests are refused.")
    ] = MAX_RECORDED_BYTES,
    served_model_name: Annotated[str | None, Option(help="What OpenAI clients call the model.")] = None,
    weight_version: Annotated[str, Option(help="What the dialects call the first weights.")] = "default",
    random_seed: Annotated[int | None, Option(help="Seeds the requests that bring no seed, in their order.")] = None,
    model_path: Annotated[str | None, _sglang("MODEL.", "--model-path", "--model")] = None,
    context_length: Annotated[int | None, _sglang("--max-model-len.")] = None,
    max_total_tokens: Annotated[int | None, _sglang("--kv-cache-tokens.")] = None,
    max_running_requests: Annotated[int | None, _sglang("--max-running.")] = None,
    mem_fraction_static: Annotated[float | None, _sglang("--memory-fraction.")] = None,
    base_gpu_id: Annotated[int, _sglang("--device cuda:N.")] = 0,
    load_format: Annotated[str, _sglang("auto, safetensors, or dummy for random weights.")] = "auto",
    enable_deterministic_inference: Annotated[bool, _sglang("--deterministic.")] = False,
    enable_memory_saver: Annotated[bool, _sglang("Always on.")] = False,
    enable_weights_cpu_backup: Annotated[bool, _sglang("Always on.")] = False,
    enable_return_routed_experts: Annotated[bool, _sglang("Always on for a mixture of experts.")] = False,
    enable_metrics: Annotated[bool, _sglang("Always on.")] = False,
    skip_server_warmup: Annotated[bool, _sglang("No effect.")] = False,
    skip_tokenizer_init: Annotated[bool, _sglang("No effect.")] = False,
    **engine_flags: Any,
) -> None:
    """Serve a model over HTTP."""
    _hide_keys()
    from rollout.cli.serve import run_server

    run_server(dict(context.params))


@app.command()
@with_engine_flags(
    "tokenizer",
    "device",
    "dtype",
    "compute_dtype",
    "tp_size",
    "dp_size",
    "max_model_len",
    "kv_cache_tokens",
    "memory_fraction",
    "gpu_memory_utilization",
    "colocated",
    "max_running",
    "threads",
    "kernels",
    "deterministic",
    "timeout",
    "trust_remote_code",
)
def generate(
    context: typer.Context,
    model: Model,
    prompts: Annotated[
        str,
        Argument(
            help="A JSON Lines, JSON or Parquet file, or a gzipped one. "
            "Each row has a string, token ids or chat messages."
        ),
    ],
    output: Annotated[
        str,
        Option(
            "--output",
            "-o",
            help="Gets a row a sample: JSON Lines, or by its ending .parquet, .json or .gz. Run again to resume.",
        ),
    ],
    prompt_key: Annotated[str | None, Option(help="The prompt's field. By default, prompt or messages.")] = None,
    chat: Annotated[bool, Option(help="Send each string as a user's message, through the chat template.")] = False,
    n: Annotated[int, Option("--n", "-n", help="Samples of each prompt.")] = 1,
    max_tokens: Annotated[int | None, Option(help="By default, up to the context limit.")] = None,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 1.0,
    top_p: float = 1.0,
    top_k: int = 0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    stop: Annotated[list[str] | None, Option(help="A string that ends a sample. May be repeated.")] = None,
    stop_token_ids: Annotated[list[int] | None, Option(help="A token that ends a sample. May be repeated.")] = None,
    ignore_eos: bool = False,
    top_logprobs: int = 0,
    prompt_logprobs: bool = False,
    seed: int = 0,
    reward: Annotated[
        str | None,
        Option(metavar="FILE.py:FUNCTION", help="Gives each output row a reward, from which pass@k is reported."),
    ] = None,
    pass_threshold: Annotated[float, Option(help="The least reward with which a sample passes.")] = 1.0,
    **engine_flags: Any,
) -> None:
    """Sample a file of prompts, for evaluation or rejection sampling."""
    from rollout.cli.generate import run_generate

    run_generate(dict(context.params))


@app.command()
@with_engine_flags("device", "dtype", "compute_dtype", "tp_size", "kernels", "trust_remote_code")
def doctor(
    model: Annotated[str | None, Argument(help="A hub id or a folder. By default, a tiny random model.")] = None,
    **engine_flags: Any,
) -> None:
    """Check versions, devices, memory, kernels and each transport, and say how to mend what fails."""
    from rollout.cli.doctor import run_doctor

    run_doctor(model, **engine_flags)


@app.command()
@with_engine_flags("device")
def demo(
    model: Model = DEFAULT_MODEL,
    steps: Annotated[int, Option(min=1)] = 15,
    seed: int = 0,
    **engine_flags: Any,
) -> None:
    """Teach a small model arithmetic by GRPO, with the trainer and the engine in separate processes."""
    from rollout.cli.demo import run_demo

    run_demo(model, steps, seed, engine_flags["device"])


@app.command()
@with_engine_flags("device", "dtype", "compute_dtype", "tp_size", "initial_weights", "kernels", before="json")
def bench(
    model: Model = DEFAULT_MODEL,
    workload: Annotated[
        list[str] | None, Option(help="group, long-prompt, tail, long-answers or turns. By default, all.")
    ] = None,
    sync: Annotated[bool, Option(help="Also time each transport.")] = True,
    json: Annotated[bool, Option(help="Print JSON instead of tables.")] = False,
    **engine_flags: Any,
) -> None:
    """Measure generation, weight syncs and this machine's roofline."""
    from rollout.cli.bench import run_bench

    run_bench(model, workload, sync, json, **engine_flags)


def main() -> None:
    try:
        app()
    except RolloutError as error:
        sys.exit(f"rollout: {error}")
