"""Picks a rank's kernels, and refuses those that cannot run this model or give wrong answers here."""

import contextlib
import importlib.util
from collections.abc import Iterator
from dataclasses import replace

import torch

from rollout.kernels.backends import ops_for
from rollout.kernels.build_tools import BUILD_TOOLS_REMEDY, missing_build_tools
from rollout.kernels.ops import Ops
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.self_check import DecoderOptions, first_wrong_kernel
from rollout.kernels.specs import PLAIN_EXPERTS, AttentionSpec
from rollout.models.config import ModelConfig
from rollout.models.sharding import Shard
from rollout.protocol.errors import StartupError
from rollout.protocol.options import EngineOptions
from rollout.weights.layout import DTYPES

_CHECKED_WINDOW = 40  # short enough for the self-check's context to outgrow


def _unmet_by_triton(options: EngineOptions, on_gpu: bool, dtype: torch.dtype) -> Iterator[str]:
    if not importlib.util.find_spec("triton"):
        yield "the `cuda` extra, for Triton"
    if not on_gpu and options.device != "cpu":
        yield "a GPU, or device='cpu' to be interpreted"
    if not on_gpu and dtype == torch.bfloat16:  # the interpreter's products fail
        yield "float32 or float16 on CPU"


def _unmet_by_flashinfer(config: ModelConfig, on_gpu: bool, dtype: torch.dtype) -> Iterator[str]:
    if not on_gpu:
        yield "a GPU"
    if not importlib.util.find_spec("flashinfer"):
        yield "the `cuda` extra, for FlashInfer"
    if dtype == torch.float32:
        yield "bfloat16 or float16"
    if any(spec.is_mla or spec.head_dim not in (64, 128, 256) for spec in config.attention_specs):
        yield "heads of size 64, 128 or 256"
    if any(spec.sliding_window for spec in config.attention_specs):
        yield "a model without sliding windows"
    if any(spec.has_sinks or spec.softcap or spec.softmax_scale for spec in config.attention_specs):
        yield "a model without attention sinks, soft-capping or a softmax scale of its own"


def _unmet_needs(
    options: EngineOptions, config: ModelConfig, device: torch.device, dtype: torch.dtype
) -> Iterator[str]:
    """Yields what the chosen kernels need and do not have."""
    on_gpu = device.type == "cuda"
    if on_gpu and torch.cuda.get_device_capability(device) < (8, 0):
        yield "a GPU of compute capability 8.0 or above"
    if on_gpu or options.kernels == "triton":
        yield from _unmet_by_triton(options, on_gpu, dtype)
    if options.kernels == "flashinfer":
        yield from _unmet_by_flashinfer(config, on_gpu, dtype)
    if options.compute_dtype == "bfloat16" and not on_gpu and options.kernels != "auto":
        yield "a GPU, or compute_dtype='float32'"
    if options.deterministic and not config.is_native:
        yield "a native family, or deterministic=False"
    if options.deterministic and options.kernels in ("flashinfer", "reference"):
        yield "deterministic=False"


def choose_ops(
    options: EngineOptions, config: ModelConfig, device: torch.device, dtype: torch.dtype, threads: int
) -> Ops:
    """Returns a new backend, or raises a StartupError that lists what the chosen kernels lack."""
    if dtype == torch.float64:
        dtype = torch.float32
    unmet = list(_unmet_needs(options, config, device, dtype))
    if unmet:
        raise StartupError(f"kernels={options.kernels!r} needs {' and '.join(unmet)}")
    compute_dtype = DTYPES.get(options.compute_dtype, torch.float32)
    ops = ops_for(options.kernels, device, dtype, threads, options.deterministic, compute_dtype)
    if options.compute_dtype != "auto" and ops.compute_dtype != compute_dtype:
        raise StartupError(f"These kernels compute in the weights' dtype, so set dtype={options.compute_dtype!r} too")
    return ops


def _specs_to_check(config: ModelConfig, shard: Shard) -> list[AttentionSpec]:
    """Returns this rank's kinds of attention. The window is a run-time argument, so one stands for all."""
    has_window = any(spec.sliding_window for spec in config.attention_specs)
    window = _CHECKED_WINDOW if has_window else 0
    specs = (replace(shard.attention(spec), sliding_window=window) for spec in config.attention_specs)
    return list(dict.fromkeys(specs))


def _decoder_options(config: ModelConfig) -> DecoderOptions:
    if not config.is_native:
        return DecoderOptions()
    rotary_dims = {
        layer.attention.head_dim: config.ropes[layer.rope_index].rotary_dim
        for layer in config.layers
        if layer.attention and not layer.mla
    }
    return DecoderOptions(
        activation=config.activation,
        has_output_norms=any(layer.norms.after_mlp for layer in config.layers),
        has_layer_scalars=config.has_layer_scalars,
        caps_logits=bool(config.logit_softcap),
        rotary_dims=rotary_dims,
    )


def check_kernels(ops: Ops, config: ModelConfig, shard: Shard) -> None:
    """Runs each kernel against its reference, and raises a StartupError if one cannot be built or is wrong."""
    specs = _specs_to_check(config, shard)
    routing = config.moe.routing if config.moe else None
    experts = config.moe.experts if config.moe else PLAIN_EXPERTS
    delta_nets = [shard.delta_net(spec) for spec in config.delta_net_specs]
    decoder = _decoder_options(config)
    try:
        # Triton launches on the current GPU, wherever its operands are.
        with torch.cuda.device(ops.device) if ops.is_cuda else contextlib.nullcontext():
            name = first_wrong_kernel(
                ops, specs, config.hidden_size, config.vocab_size, routing, experts, delta_nets, decoder
            )
    except Exception as error:
        builds_launcher = ops.is_cuda and not isinstance(ops, ReferenceOps)
        missing = missing_build_tools() if builds_launcher else None
        if missing:
            raise StartupError(
                f"Triton failed ({error}), and it needs {missing}, which this machine lacks. {BUILD_TOOLS_REMEDY}. "
                "kernels='reference' runs without Triton, slowly"
            ) from error
        raise
    if name:
        raise StartupError(
            f"The {name} kernel of {type(ops).__name__} disagrees with its reference on {ops.device} in "
            f"{ops.weight_dtype}. Check the driver and the versions of torch, Triton and Numba. "
            "kernels='reference' runs without it, slowly"
        )
