"""The ops that a model is written in. Each works on fixed buffers, so a whole step can be recorded and replayed.

A buffer has room for the largest step. An op touches only the leading rows that its `RowCount` or `Batch` says are in
use, and the shapes stated here are of those rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rollout.kernels.batch import Batch, HostBatch, RowCount
from rollout.kernels.checked_copy import PlannedCopy
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.lora import LowRank
from rollout.kernels.specs import (
    NO_PLACEHOLDERS,
    PLAIN_EXPERTS,
    Activation,
    AttentionSpec,
    ExpertSpec,
    Norm,
    Placeholders,
    RouterSpec,
    SamplerTables,
    Weight,
)


@dataclass(frozen=True)
class SplitProgram:
    """A step's program whose two parts can also be launched one at a time."""

    layers: Callable[[], None]
    head: Callable[[], None]

    def __call__(self) -> None:
        self.layers()
        self.head()


class Ops(ABC):
    """A backend: `CpuOps`, `TritonOps` or `ReferenceOps`. It also decides how weights and KV pages lie in memory."""

    lora_splits = 1  # the partial sums that `add_lora` keeps of each value between the two factors

    def __init__(self, device: torch.device, weight_dtype: torch.dtype, activation_dtype: torch.dtype) -> None:
        self.device = device
        self.is_cuda = device.type == "cuda"
        self.weight_dtype = weight_dtype
        self.activation_dtype = activation_dtype
        self.compute_dtype = activation_dtype  # of KV and of the inputs of products; sums are always float32
        # Whoever plans the memory sets this before the first step, to `attention_workspace_bytes` bytes.
        self.attention_workspace: Tensor | None = None

    # Layouts

    @abstractmethod
    def row_stride(self, columns: int) -> int:
        """Returns the distance, in values, between the rows of a buffer of activations."""

    @abstractmethod
    def weight_values(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """Returns the length of `Weight.data`, which must start as zeros."""

    @abstractmethod
    def page_values(self, spec: AttentionSpec) -> int:
        """Returns the length of one layer's KV page. A layer's cache is [num_pages, page_values]."""

    def attention_workspace_bytes(
        self, specs: Sequence[AttentionSpec], max_tokens: int, max_running: int, max_length: int
    ) -> int:
        """Returns the size of `attention_workspace`, in which nothing is kept from one `attend` to the next."""
        return 0

    @abstractmethod
    def write_rows(
        self, weight: Weight, first_row: int, values: Tensor, first_index: int, index_stride: int, copy_stats: Tensor
    ) -> None:
        """Casts, checks and stores rows. `values[r, c]` has the logical index first_index + r * index_stride + c."""

    def plan_write(
        self, weight: Weight, first_row: int, like: Tensor, first_index: int, index_stride: int
    ) -> PlannedCopy:
        """Returns `write_rows` for values that are laid out as `like` is. A backend may prepare its launch here."""
        return lambda values, stats: self.write_rows(weight, first_row, values, first_index, index_stride, stats)

    @abstractmethod
    def write_columns(self, weight: Weight, first_row: int, first_column: int, values: Tensor) -> None:
        """Stores the transpose of `values`, unchecked. `first_row` is a multiple of GROUP_ROWS."""

    @abstractmethod
    def copy_rows(self, source: Weight, target: Weight, first_row: int, num_rows: int) -> None:
        """Copies rows between two weights of one shape."""

    # Programs

    def record(self, step: Callable[[], None], batch: Batch, specs: Sequence[AttentionSpec]) -> Callable[[], None]:
        """Returns a faster equivalent of `step`, which may do nothing but call the ops below.

        `specs` has each kind of attention that `step` runs.
        """
        return step

    def record_with_head(
        self, layers: Callable[[], None], head: Callable[[], None], batch: Batch, specs: Sequence[AttentionSpec]
    ) -> Callable[[], None]:
        """Does what `record` does for a step of two parts. The ops of `head` cover only `batch.output_rows`."""
        return self.record(SplitProgram(layers, head), batch, specs)

    def plan(self, batch: Batch, specs: Sequence[AttentionSpec], host: HostBatch) -> None:  # noqa: B027
        """Prepares the attention of `specs` for the next step. It is called once the step's batch is loaded."""

    def launch(
        self, before: Callable[[], None], program: Callable[[], None], after: Callable[[], None]
    ) -> Callable[[], None]:
        """Queues the three behind earlier launches, and returns a function that waits for them."""
        before()
        program()
        after()
        if self.is_cuda:
            return torch.cuda.current_stream().record_event().synchronize
        return lambda: None

    def call(self, function: Callable[[], None]) -> None:
        """Runs ordinary Python, such as a collective, at this point of a program."""
        function()

    def progress(self) -> int:
        """Returns a number that changes while a long program advances."""
        return 0

    # Maths

    @abstractmethod
    def embed(
        self,
        batch: Batch,
        table: Weight,
        first_token: int,
        out: Tensor,
        scale: float = 1.0,
        placeholders: Placeholders = NO_PLACEHOLDERS,
    ) -> None:
        """Looks tokens up in a table that starts at `first_token`, times `scale`. Other tokens give zeros."""

    @abstractmethod
    def linear(self, num_rows: RowCount, x: Tensor, weight: Weight, bias: Weight | None, out: Tensor) -> None:
        """Writes x @ weight.T + bias to `out`: [rows, in_features] to [rows, out_features]."""

    @abstractmethod
    def add_lora(self, num_rows: RowCount, x: Tensor, update: LowRank, out: Tensor) -> None:
        """Adds to each row of `out` the update that its policy's adapter makes of that row of `x`, if it has one."""

    @abstractmethod
    def grouped_lora_down(
        self, num_pairs: RowCount, x: Tensor, offsets: Tensor, source_rows: Tensor | None, update: LowRank
    ) -> None:
        """Fills `update.values` for the product of experts that then takes `update`, and the same rows."""

    @abstractmethod
    def grouped_linear(
        self,
        num_rows: RowCount,
        x: Tensor,
        weight: Weight,
        offsets: Tensor | None,
        out: Tensor,
        source_rows: Tensor | None = None,  # [rows]: the row of `x` behind each row of `out`
        bias: Weight | None = None,  # [groups * out_features]
        update: LowRank | None = None,
    ) -> None:
        """Multiplies by a stack of matrices.

        With `offsets`, `x` is [rows, in_features], and matrix g takes the rows from offsets[g] to offsets[g + 1].
        Without, `x` is [rows, groups, in_features], matrix g takes x[:, g], and the last three must be None.
        """

    @abstractmethod
    def grouped_gate_up(
        self,
        num_pairs: RowCount,  # at least offsets[-1]
        x: Tensor,  # [tokens, hidden_size]
        source_rows: Tensor,  # [pairs]: the row of `x` behind each sorted pair
        weight: Weight,  # a stack of each expert's gate and up matrices, both [width, hidden_size]
        offsets: Tensor,  # [num_experts + 1]: where each expert's pairs start
        out: Tensor,  # [pairs, width]
        spec: ExpertSpec = PLAIN_EXPERTS,
        bias: Weight | None = None,  # [num_experts * 2 * width], in the order of the rows of `weight`
        update: LowRank | None = None,
    ) -> None:
        """Writes the activation for each pair, from its token's row and its expert's two matrices."""

    @abstractmethod
    def select_experts(
        self,
        num_tokens: RowCount,
        spec: RouterSpec,
        router_logits: Tensor,  # [tokens, num_experts], float32
        score_bias: Weight | None,  # [num_experts]
        topk_ids: Tensor,  # [tokens, top_k], int32
        topk_weights: Tensor,  # [tokens, top_k], float32
        logit_bias: Weight | None = None,  # [num_experts], float32, as is the next
        expert_scales: Weight | None = None,
    ) -> None:
        """Writes each token's experts, best first, and their weights. The ids are valid whatever the logits."""

    @abstractmethod
    def sort_by_expert(
        self,
        num_tokens: RowCount,
        topk_ids: Tensor,  # [tokens, top_k]
        expert_offsets: Tensor,  # [num_experts + 1]: where each expert's pairs start
        source_rows: Tensor,  # [tokens * top_k]: the token's row of each sorted pair
        sorted_rows: Tensor,  # [tokens * top_k]: where each entry of `topk_ids` went
    ) -> None:
        """Sorts the pairs of a token and one of its experts by expert, then by token, and writes the last three."""

    @abstractmethod
    def combine(
        self,
        num_tokens: RowCount,
        expert_outputs: Tensor,  # [tokens * top_k, hidden_size], in sorted order
        sorted_rows: Tensor,  # [tokens * top_k]
        topk_weights: Tensor,  # [tokens, top_k]
        shared_gate: Tensor | None,  # [tokens, 1]
        out: Tensor,  # [tokens, hidden_size]
        add: bool,
    ) -> None:
        """Writes the weighted sum of each token's experts. `add` adds `out`, times the sigmoid of any `shared_gate`."""

    @abstractmethod
    def rms_norm(
        self,
        num_rows: RowCount,
        x: Tensor,
        norm: Norm | None,
        out: Tensor | None,
        update: Tensor | None = None,
        update_norm: Norm | None = None,
        layer_scalar: Weight | None = None,
    ) -> None:
        """Given an `update`, sets `x` to (x + update_norm(update)) * layer_scalar. Then writes norm(x) to `out`.

        A step whose operand is None is left out. The tensors are [rows, width] with one row stride, and `out` may be
        either of the others. If the norms' weights are shorter than a row, each such part is normalised by itself.
        """

    @abstractmethod
    def gated_activation(
        self, num_rows: RowCount, activation: Activation, gate: Tensor, up: Tensor, out: Tensor
    ) -> None:
        """Writes the activation of `gate` and `up` to `out`, which may be `up`.

        All three are [rows, width], or `gate` is [rows, heads, width / heads].
        """

    @abstractmethod
    def soft_cap(self, num_rows: RowCount, x: Tensor, cap: float) -> None:
        """Replaces `x`, which is float32 [rows, width], with cap * tanh(x / cap)."""

    @abstractmethod
    def take_rows(self, num_rows: RowCount, x: Tensor, sources: Tensor, out: Tensor) -> None:
        """Writes x[sources[r]] to each row r of `out`."""

    @abstractmethod
    def rotate(self, batch: Batch, x: Tensor, cos_sin: Tensor, interleaved: bool, out: Tensor) -> None:
        """Applies RoPE to [tokens, heads, rotary_dim]. `out` may be `x`.

        The two numbers that turn together are neighbours if `interleaved`, and otherwise one from each half.
        """

    @abstractmethod
    def rotate_and_store(
        self,
        batch: Batch,
        spec: AttentionSpec,
        qkv: Tensor,  # [tokens, spec.qkv_width]
        qk_norms: tuple[Weight, Weight | None] | None,  # each [head_dim]; a layer without keys has no second
        eps: float,
        cos_sin: Tensor | None,  # [positions, rotary_dim], for the first rotary_dim numbers of each head
        kv_cache: Tensor,  # [num_pages, page_values]
        zero_centered: bool = False,  # of `qk_norms`
    ) -> None:
        """Normalises (given `qk_norms`) and rotates (given `cos_sin`) queries and keys, and caches keys and values.

        The queries end up at the start of each row of `qkv`, and its keys may be overwritten.

        Tuned kernels cache a value that is not finite as zeros, with NaN in its key. Rows that cannot see it still
        multiply it by 0, and must not be spoiled.
        """

    def store_kv(self, batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor) -> None:
        """Caches the keys and values of `qkv` as they are."""
        self.rotate_and_store(batch, spec, qkv, None, 0, None, kv_cache)

    @abstractmethod
    def attend(
        self, batch: Batch, spec: AttentionSpec, qkv: Tensor, kv_cache: Tensor, out: Tensor, sinks: Weight | None = None
    ) -> None:
        """Runs causal attention of the queries in `qkv` over the cache, into [tokens, spec.output_width].

        `sinks` is [num_heads]. A page that lies wholly before a row's window may be another's, and is not read for it.
        """

    @abstractmethod
    def gated_delta_net(
        self,
        batch: Batch,
        spec: DeltaNetSpec,
        projected: Tensor,  # [tokens, any], with the columns of `spec.sections`
        weights: DeltaNetWeights,
        eps: float,  # of the gated norm
        conv_states: Tensor,  # [num_states, *spec.conv_state_shape], float32
        recurrent_states: Tensor,  # [num_states, *spec.recurrent_state_shape], float32
        workspace: Tensor,  # [tokens, spec.workspace_width]
        out: Tensor,  # [tokens, spec.value_dim]
    ) -> None:
        """Applies the causal convolution, the gated delta rule and the gated norm to each run, from its source state.

        It stores the states that `batch.state_targets` names. On CPU, and if the backend is deterministic, a token's
        bits do not depend on where its sequence was cut into runs.
        """

    @abstractmethod
    def sample(
        self,
        num_rows: RowCount,
        logits: Tensor,
        draws: Tensor,
        tables: SamplerTables,
        tokens: Tensor,
        logprobs: Tensor,
        entropies: Tensor,
    ) -> None:
        """Picks a token for each row as `draws` says, or -1 where a logit is not finite.

        `logits` is [rows, vocab_size], and is overwritten. `draws` is [rows, len(Draw)]. Logits go through the biases,
        the repetition, frequency and presence penalties and the temperature, and the entropy is taken there. The
        filters follow: the allowed tokens, of which there must be one, and then top-k, top-p and min-p.

        A row with a penalty counts its new token in `tables.seen`. A forced token that a filter cuts has logprob -inf.
        Tokens that tie with the last one kept by top-k or top-p are kept too.
        """

    @abstractmethod
    def pack_masks(self, logprobs: Tensor, rows: Tensor, out: Tensor) -> None:
        """Writes which tokens are above -inf in each of `logprobs[rows]`, in the form that packed_masks.py describes.

        `out` is int32 [len(rows), packed_words(vocab_size)], and must start as zeros. This op is never recorded.
        """
