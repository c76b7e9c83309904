"""The kernels of mixtures, latent attention and adapters against their torch references."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from support import TRITON_DEVICE
from support.kernel_helpers import (
    CPU,
    agree,
    blank,
    buffer,
    ints,
    weight,
)

from rollout.kernels.batch import Batch, HostBatch, RowCount
from rollout.kernels.cuda import matmul, matmul_tilings
from rollout.kernels.cuda.ops import TritonOps, _graph_sizes
from rollout.kernels.lora import Lora, LoraBounds, LoraFactors, LowRank, UpFactor
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.self_check import _EXPERT_LOADS, first_wrong_kernel
from rollout.kernels.specs import (
    GELU_TANH,
    GROUP_ROWS,
    Activation,
    ActivationKind,
    AttentionSpec,
    ExpertSpec,
    RouterSpec,
    Weight,
)

ROUTINGS = [
    RouterSpec(5, 2, False),
    RouterSpec(8, 1, True, has_logit_bias=True),
    RouterSpec(12, 3, False, 2.0, num_groups=3, topk_groups=1, group_score_experts=1, has_expert_scales=True),
    RouterSpec(24, 5, True, 2.5, num_groups=6, topk_groups=2, has_score_bias=True),
]
GPT_OSS = ExpertSpec(Activation(ActivationKind.CLAMPED_SWIGLU, 1.702, 1.0), is_interleaved=True)


@pytest.fixture
def make(tuned):
    return tuned


def routed(ops, routing, logits, bias):
    experts = ints(ops, [[-1] * routing.top_k] * len(logits))
    topk_weights = torch.zeros(experts.shape, device=ops.device)
    vector = Weight(bias.to(ops.device), bias.shape)
    uses = (routing.has_score_bias, routing.has_logit_bias, routing.has_expert_scales)
    score_bias, *others = (vector if is_used else None for is_used in uses)
    count = RowCount(ops.device, len(logits))
    ops.select_experts(count, routing, logits.to(ops.device), score_bias, experts, topk_weights, *others)
    return experts, topk_weights


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
def test_moe_matches_and_ignores_the_batch(make, routing):
    x, logits, bias = torch.randn(90, 21), torch.randn(90, routing.num_experts), torch.randn(routing.num_experts) / 4
    logits[:, 3] += 3  # more rows than a tile holds, and for another expert none
    logits[:, 1] -= 30
    gate_up = torch.randn(routing.num_experts * 2 * GROUP_ROWS, 21) / 4  # of whose rows 19 are used
    down = torch.randn(routing.num_experts * GROUP_ROWS, 19) / 4

    def run(ops, first=0):
        count, experts, topk_weights = 90 - first, *routed(ops, routing, logits[first:], bias)
        rows, pairs = RowCount(ops.device, count), RowCount(ops.device, experts.numel())
        offsets, sources, places = (ints(ops, [0] * size) for size in (routing.num_experts + 1, int(pairs), int(pairs)))
        ops.sort_by_expert(rows, experts, offsets, sources, places)
        out = buffer(ops, x[first:])
        activated = blank(ops, int(pairs), 19)
        results = blank(ops, int(pairs), 21)
        ops.grouped_gate_up(pairs, out, sources, weight(ops, gate_up), offsets, activated)
        ops.grouped_linear(pairs, activated, weight(ops, down), offsets, results)
        gate = logits[first:, :1].to(ops.device) if routing.top_k == 2 else None
        ops.combine(rows, results, places, topk_weights, gate, out, add=routing.top_k > 1)
        return out, experts

    assert torch.equal(agree(run, make())[0][-2:], run(make(), first=88)[0])


def random(*shape):
    return (torch.randn(shape) / 4).half().float()


def low_rank(ops, factors, policies, token_rows, splits):
    """`factors` has, by policy, a down factor and for each up factor its rank, its values and its first output."""
    factor_ops = copy.copy(ops)
    factor_ops.weight_dtype = ops.activation_dtype
    stored = {}
    for policy, (down, ups) in factors.items():
        stored[policy] = LoraFactors(weight(factor_ops, down), [])
        for stop, (rank, up, first) in zip(itertools.accumulate(rank for rank, _, _ in ups), ups, strict=True):
            inputs, outputs = slice(stop - rank, stop), slice(first, first + len(up))
            stored[policy].ups.append(UpFactor(inputs, weight(factor_ops, up), outputs))
    lora = Lora.empty(LoraBounds.of(stored, num_policies=4), ops.device)
    lora.load(stored)
    values = blank(
        ops, len(policies if token_rows is None else token_rows), splits * lora.bounds.total_rank, torch.float32
    )
    return LowRank(lora, ints(ops, policies), token_rows, values)


@pytest.mark.parametrize(
    ("spec", "width", "lora_rank", "dtype"),
    [(GPT_OSS, 37, 5, torch.float32), (GPT_OSS, 8, 16, torch.float16), (ExpertSpec(GELU_TANH), 37, 35, torch.float32)],
    ids=str,
)
def test_experts_take_biases_and_lora_in_either_layout(make, spec, width, lora_rank, dtype):
    loads = [11, 0, 1, 3]
    num_experts, num_pairs, hidden_size = len(loads), sum(loads), 21
    x, source_rows = torch.randn(9, hidden_size), torch.randint(9, (num_pairs,)).tolist()
    padded_rows = GROUP_ROWS * (math.ceil(2 * width / GROUP_ROWS) if spec.is_interleaved else 4)
    stacks = [[(padded_rows, hidden_size), (2 * width,)], [(GROUP_ROWS, width), (hidden_size,)]]  # matrices and biases
    stacks = [[(torch.randn(num_experts, *shape).flatten(0, 1) / 4).to(dtype) for shape in stack] for stack in stacks]
    sizes = [(hidden_size, width, 2), (width, hidden_size, 1)]  # each projection's inputs, outputs and matrices
    ranks = {0: lora_rank, 2: 8}  # by policy
    factors = [
        {
            policy: (random(num_experts * rank, inputs), [(rank, random(outputs, num_experts * matrices * rank), 0)])
            for policy, rank in ranks.items()
        }
        for inputs, outputs, matrices in sizes
    ]

    def run(ops):
        pairs, offsets = RowCount(ops.device, num_pairs), ints(ops, [0, *itertools.accumulate(loads)])
        token_rows = ints(ops, source_rows)

        def operands(projection, inputs, rows):
            update = low_rank(ops, factors[projection], [0, 0, 0, 2, 1, 0, 2, 2, 0], token_rows, splits=1)
            ops.grouped_lora_down(pairs, inputs, offsets, rows, update)
            return *(weight(ops, values) for values in stacks[projection]), update

        inputs = buffer(ops, x)
        activated, out = blank(ops, num_pairs, width), blank(ops, num_pairs, hidden_size)
        matrices, bias, update = operands(0, inputs, token_rows)
        ops.grouped_gate_up(pairs, inputs, token_rows, matrices, offsets, activated, spec, bias, update)
        matrices, bias, update = operands(1, activated, None)
        ops.grouped_linear(pairs, activated, matrices, offsets, out, bias=bias, update=update)
        return activated, out

    agree(run, make(dtype), atol=1e-4 if dtype == torch.float32 else None)


@pytest.mark.parametrize(
    ("num_tokens", "padded"), [(1, None), (85, None), (86, None), (1400, None), (70, 512), (0, 96)]
)
def test_pairs_are_sorted_by_expert_and_then_by_token(make, num_tokens, padded):
    ops = make()
    routes = (torch.rand(1400, 37) * torch.arange(37)).topk(6).indices.int().to(ops.device)
    topk_ids = routes[:, 3:]  # as a later layer's lie
    count = RowCount(ops.device, num_tokens)
    count.padded = padded
    offsets, source_rows, sorted_rows = (ints(ops, [-1] * size) for size in (38, 4200, 4200))
    ops.sort_by_expert(count, topk_ids, offsets, source_rows, sorted_rows)

    experts = topk_ids[:num_tokens].flatten().tolist()
    order = sorted(range(len(experts)), key=experts.__getitem__)
    untouched = [-1] * (4200 - len(order))
    assert offsets.tolist() == [sum(each < expert for each in experts) for expert in range(38)]
    assert source_rows.tolist() == [pair // 3 for pair in order] + untouched
    assert sorted_rows.tolist() == sorted(range(len(order)), key=order.__getitem__) + untouched


@pytest.mark.triton
@pytest.mark.parametrize("tiling", matmul_tilings.EXPERT_TILINGS.values(), ids=str)
def test_every_expert_tile_covers_uneven_experts_and_nothing_else(tiling):
    torch.manual_seed(0)
    ops = TritonOps(TRITON_DEVICE, torch.float16, deterministic=False)
    if tiling.shared_bytes >= ops._shared_bytes:
        pytest.skip("this GPU never takes that tile")
    loads = [0, 2 * tiling.rows + 1, 1, 0, tiling.rows]  # five tiles of rows, which leaves the last band short
    offsets = [0, *itertools.accumulate(loads)]
    width = tiling.columns // 2 + 3
    x = torch.randn(50, 150).half()
    stack = (torch.randn(len(loads), 2, width, 150) / 12).half()
    source_rows = torch.randint(50, (offsets[-1],))
    out = buffer(ops, torch.full((offsets[-1] + 9, width + 2), 7.0))
    operands = (buffer(ops, x), weight(ops, stack.flatten(0, 2)), out[:, :width])
    tables = {"offsets": ints(ops, offsets), "source_rows": ints(ops, source_rows.tolist())}
    matmul.multiply(tiling._replace(band=3), len(out), *operands, **tables, gated=True)

    matrices = stack.double().repeat_interleave(torch.tensor(loads), 0)
    gate, up = torch.einsum("pk,pmwk->mpw", x[source_rows].double(), matrices)
    expected = torch.full(out.shape, 7.0, dtype=torch.float64)
    expected[: offsets[-1], :width] = torch.nn.functional.silu(gate) * up
    torch.testing.assert_close(out.cpu().double(), expected, atol=1e-3, rtol=1e-3)


def test_tiles_grow_with_the_load_unless_bits_must_not_depend_on_it():
    def tilings(deterministic, kilobytes):
        choose = matmul_tilings.expert_tiling
        return [choose(load, torch.bfloat16, deterministic, kilobytes * 1024) for load in (*_EXPERT_LOADS, 10**6)]

    table = list(matmul_tilings.EXPERT_TILINGS.values())
    assert tilings(False, 228) == [*table, table[-1]], "the self-check's loads must reach every row of the table"
    assert all(tiling.shared_bytes < 100 * 1024 for tiling in tilings(False, 100))
    assert len(set(tilings(True, 228))) == 1


@pytest.mark.parametrize("max_running", [1, 5, 256, 1000, 1024, 4096])
def test_graphs_cover_every_decode_step_with_few_sizes_and_little_padding(max_running):
    sizes = _graph_sizes(max_running)
    assert sizes[-1] == min(max_running, 2048) and len(sizes) < 40
    assert all(smaller < size <= smaller + max(32, smaller / 8) for smaller, size in itertools.pairwise(sizes))


@pytest.mark.triton
@pytest.mark.parametrize(
    ("num_rows", "num_outputs", "covered"),
    [(250, 250, [256, 256]), (250, 3, [256, 4]), (250, 0, [256, 0]), (300, 20, [300, 24])],
    ids=["decode", "prefill", "a chunk of prefill", "too long for a graph"],
)
def test_the_head_is_padded_by_the_outputs_and_not_by_the_rows(num_rows, num_outputs, covered):
    ops = TritonOps(torch.device("cpu"), torch.float32, deterministic=False)
    batch = Batch.empty(ops.device, max_tokens=512, max_running=256, max_pages=1)
    counts = []
    program = ops.record_with_head(
        lambda: counts.append(int(batch.rows)), lambda: counts.append(int(batch.output_rows)), batch, []
    )
    zeros = np.zeros(num_rows, np.int32)
    host = HostBatch(zeros, zeros, batch.page_table.numpy())
    batch.load(host)
    batch.output_rows.set(num_outputs)
    ops.plan(batch, [], host)
    program()
    assert counts == covered


@pytest.mark.triton
@pytest.mark.parametrize(
    "weight_dtype", [pytest.param(torch.bfloat16, marks=pytest.mark.cuda), torch.float32], ids=["head", "deepseek"]
)
def test_float32_logits_come_from_cublas_with_no_rounding_to_bfloat16(weight_dtype, monkeypatch):
    monkeypatch.delattr(matmul, "multiply")
    torch.manual_seed(0)
    ops = TritonOps(TRITON_DEVICE, torch.bfloat16, deterministic=False)
    x = torch.randn(2100, 96).bfloat16()  # more rows than are widened at a time
    matrix = torch.randn(61, 96).to(weight_dtype)
    out = torch.full((2200, 64), 7.0, device=ops.device)
    stored = Weight(matrix.flatten().to(ops.device), matrix.shape)
    ops.linear(RowCount(ops.device, 2100), x.to(ops.device), stored, None, out[:, :61])
    expected = torch.full(out.shape, 7.0, dtype=torch.float64)
    expected[:2100, :61] = x.double() @ matrix.double().T
    torch.testing.assert_close(out.cpu().double(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("routing", ROUTINGS, ids=str)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_logits_that_are_not_finite_still_pick_real_experts(make, routing):
    logits = torch.tensor([math.nan, math.inf, -math.inf])[:, None].repeat(1, routing.num_experts)
    for row in routed(make(), routing, logits, torch.zeros(routing.num_experts))[0].tolist():
        assert len(set(row)) == routing.top_k and set(row) <= set(range(routing.num_experts))


@pytest.mark.parametrize(("dtype", "ranks"), [(torch.float32, (5, 35, 3)), (torch.float16, (8, 40, 16))], ids=str)
def test_each_row_gets_its_own_adapter_and_the_same_bits_alone(make, dtype, ranks):
    num_rows, in_features, split = 37, 150, 37 if dtype == torch.float32 else 136
    x, before = random(num_rows, in_features), random(num_rows, split + 32)
    first, second, third = ranks
    factors = {  # policy 1 has no adapter, and policy 3 has one on the second weight alone
        0: (
            random(first + second, in_features),
            [(first, random(split, first), 0), (second, random(24, second), split)],
        ),
        3: (random(third, in_features), [(third, random(24, third), split)]),
    }
    policies = [0] * 11 + torch.tensor([0, 1, 3])[torch.randint(3, (num_rows - 12,))].tolist() + [3]

    def run(ops, rows=slice(None), own=factors):
        out = buffer(ops, before[rows])
        token_rows = ints(ops, range(num_rows)[rows]) if rows.start else None
        update = low_rank(ops, own, policies, token_rows, ops.lora_splits)
        ops.add_lora(RowCount(ops.device, len(out)), buffer(ops, x[rows]), update, out)
        return out

    together = agree(run, make(dtype)).cpu()
    assert torch.equal(together[torch.tensor(policies) == 1].float(), before[torch.tensor(policies) == 1])
    assert torch.equal(together[-1:], run(make(dtype), slice(36, 37), {3: factors[3]}).cpu())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_each_head_has_its_own_matrix_which_may_be_written_by_columns(make, dtype):
    x, matrices = torch.randn(9, 3 * 12), (torch.randn(3, 7, 37) / 3).to(dtype)

    def run(ops):
        stack, out = weight(ops, torch.zeros(3 * 64, 7)), buffer(ops, torch.ones(9, 3 * 40))
        for head, matrix in enumerate(matrices.to(ops.device)):
            ops.write_columns(stack, 64 * head, 3, matrix[3:])
            ops.write_columns(stack, 64 * head, 0, matrix[:3])
        source, target = buffer(ops, x).unflatten(1, (3, 12))[..., :7], out.unflatten(1, (3, 40))[..., :37]
        ops.grouped_linear(RowCount(ops.device, 9), source, stack, None, target)
        return out

    agree(run, make(dtype))


@pytest.mark.parametrize("interleaved", [False, True])
def test_part_of_each_head_is_rotated_from_its_slots_offset(make, interleaved):
    x, cos_sin = torch.randn(4, 3 * 10), torch.randn(20, 6)

    def run(ops):
        batch, values = Batch.empty(ops.device, max_tokens=4, max_running=2, max_pages=1), buffer(ops, x)
        batch.rows.set(4)
        batch.positions[:], batch.slots[2:], batch.angle_offsets[1] = ints(ops, [3, 4, 0, 4]), 1, 11
        part = values.unflatten(1, (3, 10))[..., 4:]
        ops.rotate(batch, part, cos_sin.to(ops.device), interleaved, part)
        return values

    agree(run, make())


def test_the_self_check_covers_moe_and_mla(make, monkeypatch):
    shapes = ([AttentionSpec(4, 1, 40, kv_lora_rank=32, softmax_scale=0.3)], 96, 500, ROUTINGS[-1], GPT_OSS)
    assert first_wrong_kernel(make(), *shapes) is None
    monkeypatch.setattr(broken := make(), "combine", lambda *operands, add: None)
    assert first_wrong_kernel(broken, *shapes) == "combine"


def test_the_self_check_covers_a_score_bias_without_groups(monkeypatch):
    ops = ReferenceOps(CPU, torch.float32, torch.float32)
    right = ops.select_experts
    monkeypatch.setattr(ops, "select_experts", lambda *operands: right(*operands[:3], None, *operands[4:]))
    assert first_wrong_kernel(ops, [], 16, 32, RouterSpec(8, 2, True, has_score_bias=True)) == "select_experts"
