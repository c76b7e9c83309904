"""Runs transformers' own modelling code on our weights, matrix products and paged attention."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollout.kernels.batch import HostBatch
from rollout.models.base import Buffer, ForwardContext, Model
from rollout.models.config import ModelConfig
from rollout.models.hf_backend import products
from rollout.models.hf_backend.attention import PagedAttention
from rollout.models.hf_backend.matrix import Matrix
from rollout.models.hf_backend.meta_model import ParamRef, build_meta_model, param_refs
from rollout.models.hf_backend.step_runner import Step, StepRunner
from rollout.models.hf_backend.tensor_parallel import plan_splits, split_product
from rollout.models.hf_backend.trace import Batching, Trace
from rollout.models.hf_backend.weights import WeightDeclarer
from rollout.models.sharding import Shard
from rollout.sync.checkpoint.skeleton import head_of
from rollout.weights import integers

log = logging.getLogger(__name__)

_STEP_TOKENS_WITH_STATES = 512  # transformers' scans and eager attention allocate tokens x context x heads


class TransformersModel(Model):
    """One rank's part of a model of no native family.

    It owns a transformers model without values, and points that model's tensors at the weights of the context that
    it was last given. The model runner's thread runs it.
    """

    is_recordable = False

    def __init__(self, config: ModelConfig, shard: Shard) -> None:
        super().__init__(config, shard)
        assert config.trace
        self._trace: Trace = config.trace(shard.tp_size)
        self._runner: StepRunner | None = None  # from the first step on
        self._model: Any = None
        self._refs: list[ParamRef] = []
        self._integer_tables: list[tuple[ParamRef, Tensor]] = []  # each with the values that the model starts with
        self._ctx: ForwardContext | None = None
        self._host: HostBatch

        model = build_meta_model(config.transformers_config)
        plain_weights = self._trace.structure.plain_weights
        self._splits = plan_splits(model, param_refs(model), plain_weights, shard)
        WeightDeclarer(model, plain_weights, self._splits, self.layout).declare()
        weight_names = {module: f"{name}.weight" for name, module in model.named_modules()}
        self.embedding_name = weight_names.get(model.get_input_embeddings(), "")
        self.head_name = weight_names.get(head_of(model), "")

        self.add_buffers(qkv=1, attn_output=1)
        for index, spec in enumerate(self._trace.attention_specs):
            self.add_kv_cache(f"layers.{index}", spec)
            self.add_buffers(qkv=spec.qkv_width, attn_output=spec.output_width)
        if routing := self._trace.routing:
            self.add_buffers(routes=Buffer(len(routing.modules) * routing.top_k, dtype=torch.int32))
        if self._trace.state_bytes:
            self.own_state_bytes = 2 * self._trace.state_bytes  # samples that change their group are copied
            self.own_state_bytes_per_token = self._trace.state_bytes_per_token
            self.max_step_tokens = _STEP_TOKENS_WITH_STATES

    def begin_step(self, host: HostBatch) -> None:
        self._host = host

    def free_states(self, states: Iterable[int]) -> None:
        if self._runner:
            self._runner.states.free(states)

    def forward(self, ctx: ForwardContext) -> None:
        if self._runner is None:
            self._runner = self._start(ctx)
        if ctx is not self._ctx:
            self._bind(ctx)
        for ref, initial in self._integer_tables:  # anew each step, since a sync may have written to the words
            table = integers.from_words(ctx.weights[ref.name].data.view(*initial.shape, integers.WORDS))
            # Before the first load, and with random weights, it is all zeros, which the model may divide by.
            ref.put(torch.where(table.any(), table.to(initial.dtype), initial))
        layers = [(spec, ctx.kv_caches[name]) for name, spec in self.kv_caches.items()]
        step = Step(
            token_ids=ctx.batch.token_ids().clamp(min=0),
            positions=self._host.positions,
            run_table=self._host.run_table,
            output_sources=self._host.output_sources,
            attention=PagedAttention(ctx.ops, ctx.batch, layers, ctx.buffers["qkv"], ctx.buffers["attn_output"]),
            logits=ctx.logits,
            first_token=self.shard.part(self.config.vocab_size).start,
            routes=ctx.buffers.get("routes"),
        )
        self._runner.run(step)

    def compute_logits(self, ctx: ForwardContext) -> None:
        """Does nothing, since transformers' code has computed them in `forward`."""

    def _start(self, ctx: ForwardContext) -> StepRunner:
        """Builds the model that runs, with the buffers that it computes in the backend's dtype and on its device."""
        if self._trace.strategy.batching is Batching.RECOMPUTE:
            log.warning(
                "This model's cache disagrees with its forward pass, so each step computes its samples from their "
                "first token. That is very slow. A newer transformers may not need it"
            )
        self._model = build_meta_model(self.config.transformers_config, ctx.ops.activation_dtype)
        self._refs = list(param_refs(self._model))
        for ref in self._refs:
            if not ref.tensor.is_floating_point():
                initial = torch.zeros_like(ref.tensor, device="cpu") if ref.tensor.is_meta else ref.tensor
                self._integer_tables.append((ref, initial.to(ctx.ops.device)))
        for module in self._model.modules():
            for name in module._non_persistent_buffers_set:
                buffer = module._buffers.get(name)
                if buffer is not None:
                    module._buffers[name] = buffer.to(ctx.ops.device)
        return StepRunner(self._model, self._trace.structure, self._trace.strategy)

    def _bind(self, ctx: ForwardContext) -> None:
        """Points the model's tensors at the context's weights."""
        self._ctx = ctx
        for ref in self._refs:
            parameter = self.layout.aliases.get(ref.name, ref.name)
            if ref.is_matrix and ref.name not in self._trace.structure.plain_weights:
                ref.put(self._matrix(ctx, ref, parameter))
            elif ref.tensor.is_floating_point():
                shape = (-1, *ref.tensor.shape[1:]) if parameter in self._splits else ref.tensor.shape
                ref.put(ctx.weights[parameter].data.view(shape))

    def _matrix(self, ctx: ForwardContext, ref: ParamRef, parameter: str) -> Tensor:
        split = self._splits.get(parameter)
        if ref.is_experts:
            out_features = len(split.kept) if split and split.is_by_outputs else ref.linear_shape[0]
            project = partial(products.project_by_expert, ctx, parameter, len(ref.tensor), out_features)
        else:
            project = partial(products.project, ctx, parameter)
        whole_product = split_product(project, split, partial(products.all_reduce, ctx))
        return Matrix.of(ref, ctx.buffers["qkv"], whole_product, partial(products.look_up, ctx, parameter))
