"""The Gated DeltaNet kernels against their reference, and the reference against transformers."""

import math
import random

import pytest
import torch
from support.kernel_helpers import CPU, agree, blank, buffer
from transformers import Qwen3NextConfig
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextGatedDeltaNet

from rollout.kernels.batch import Batch
from rollout.kernels.delta_net import DeltaNetSpec, DeltaNetWeights
from rollout.kernels.reference import ReferenceOps
from rollout.kernels.self_check import first_wrong_kernel, host_batch_of_runs
from rollout.kernels.specs import Weight

GROUPED = DeltaNetSpec(2, 4, key_head_dim=10, value_head_dim=7, conv_kernel_size=4, interleaved=True)
WIDE = DeltaNetSpec(1, 1, key_head_dim=19, value_head_dim=70, conv_kernel_size=2)
NARROW = DeltaNetSpec(1, 1, key_head_dim=8, value_head_dim=8, conv_kernel_size=4)
MAX_ROWS = 128
NUM_STATES = 8


def random_weights(spec):
    heads = spec.num_value_heads
    conv = torch.randn(spec.conv_dim * spec.conv_kernel_size) / 2
    return conv, torch.randn(heads) / 2, torch.randn(heads) / 2 - 3, torch.rand(spec.value_head_dim) + 0.5


def run_of(source, num_rows, target, saves=None):
    """Returns a run's source and the targets of its rows. `saves` has more targets, by row."""
    return source, [(saves or {}).get(row, -1) for row in range(num_rows - 1)] + [target]


class Layer:
    """One layer's op as an engine runs it: recorded, and on states and buffers that start as NaN."""

    def __init__(self, ops, spec, weights):
        self.ops = ops
        self.batch = Batch.empty(ops.device, MAX_ROWS, max_running=48, max_pages=1)
        shapes = (spec.conv_state_shape, spec.recurrent_state_shape)
        self.states = [torch.full((NUM_STATES, *shape), math.nan, device=ops.device) for shape in shapes]
        self.projected = blank(ops, MAX_ROWS, spec.projected_width)
        self.out = blank(ops, MAX_ROWS, spec.value_dim)
        stored = DeltaNetWeights(*(Weight(values.to(ops.device), values.shape) for values in weights))
        workspace = blank(ops, MAX_ROWS, spec.workspace_width)
        operands = (self.batch, spec, self.projected, stored, 1e-6, *self.states, workspace, self.out)
        self.program = ops.record(lambda: ops.gated_delta_net(*operands), self.batch, [])

    def step(self, runs, projected):
        host = host_batch_of_runs(runs)
        self.batch.load(host)
        self.ops.plan(self.batch, [], host)
        self.projected[: len(host.slots)] = buffer(self.ops, projected[: len(host.slots)])
        self.program()
        return self.out[: len(host.slots)].clone()


def test_the_reference_matches_transformers():
    torch.manual_seed(0)
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    config = Qwen3NextConfig(hidden_size=28, linear_key_head_dim=10, linear_value_head_dim=7, **heads)
    module = Qwen3NextGatedDeltaNet(config, 0).requires_grad_(False)
    weights = random_weights(GROUPED)
    parameters = (module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight)
    for parameter, values in zip(parameters, weights, strict=True):
        parameter.view(-1).copy_(values)
    x = torch.randn(70, 28)
    projected = torch.cat([module.in_proj_qkvz(x), module.in_proj_ba(x), torch.zeros(70, 16)], dim=1)
    layer = Layer(ReferenceOps(CPU, torch.float32, torch.float32), GROUPED, weights)
    mixed = layer.step([run_of(-1, 70, 0)], projected[:, : GROUPED.projected_width])
    torch.testing.assert_close(module.out_proj(mixed), module(x[None])[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("spec", "dtype"), [(GROUPED, torch.float16), (WIDE, torch.float32), (WIDE, torch.bfloat16)])
def test_prefills_forks_drafts_and_decodes_match(tuned, spec, dtype):
    steps = [
        [run_of(-1, 1, 0), run_of(-1, 36, 1, saves={1: 2})],
        [run_of(2, 1, 3), run_of(2, 2, 4), run_of(0, 3, 5, saves={0: 0, 1: 6})],
        [run_of(state, 1, state) for state in (0, 1, 6)],
        [run_of(5, 1, 5)],  # the stale runs after this one must not run again
        [run_of(state, 1, state) for state in (1, 4)],
    ]
    weights = random_weights(spec)
    inputs = torch.randn(len(steps), MAX_ROWS, spec.projected_width).to(dtype)

    def run(ops):
        layer = Layer(ops, spec, weights)
        return tuple(layer.step(runs, projected) for runs, projected in zip(steps, inputs, strict=True))

    agree(run, tuned(dtype, deterministic=False))


@pytest.mark.parametrize("case", ["repeated token", "sudden forgetting", "a save on every row"])
def test_hard_prefills_match(tuned, case):
    weights = random_weights(NARROW)
    projected = torch.randn(MAX_ROWS, NARROW.projected_width).half()
    *_, b, a = NARROW.sections
    saves = {}
    if case == "repeated token":  # equal keys that overwrite each other, and are never forgotten
        projected[:] = projected[0].clone()
        projected[:, b.start] = 10
        projected[:, a.start] = -20
    elif case == "sudden forgetting":
        projected[10, a.start] = 200
    else:  # more chunks than the step's graph has room for
        saves = {row: 1 + row % 7 for row in range(12)}
    agree(
        lambda ops: Layer(ops, NARROW, weights).step([run_of(-1, 40, 0, saves)], projected),
        tuned(torch.float16, deterministic=False),
    )


def test_bits_do_not_depend_on_the_cuts_or_on_the_other_runs(tuned):
    weights = random_weights(NARROW)
    projected = torch.randn(40, NARROW.projected_width)
    whole = Layer(tuned(), NARROW, weights).step([run_of(-1, 40, 0)], projected)

    layer = Layer(tuned(), NARROW, weights)
    rng = random.Random(0)
    broken = torch.full((2, NARROW.projected_width), math.nan)
    source = -1
    done = 0
    while done < len(projected):
        num_rows = min(rng.choice([1, 1, 2, 9]), len(projected) - done)
        target = rng.randrange(1, 3)
        with_rejected_draft = torch.cat([broken, projected[done : done + num_rows], broken])
        runs = [run_of(-1, 2, 0), run_of(source, num_rows + 1, 3, saves={num_rows - 1: target})]
        assert torch.equal(layer.step(runs, with_rejected_draft)[2:-1], whole[done : done + num_rows])
        source = target
        done += num_rows


def test_the_self_check_finds_a_kernel_that_loses_its_state(tuned):
    def first_wrong(ops):
        return first_wrong_kernel(ops, [], 16, 32, delta_nets=[NARROW])

    assert first_wrong(tuned()) is None
    ops = tuned()
    sound = ops.gated_delta_net

    def forgetful(*operands):
        sound(*operands)
        operands[6].zero_()

    ops.gated_delta_net = forgetful
    assert first_wrong(ops) == "gated_delta_net"
