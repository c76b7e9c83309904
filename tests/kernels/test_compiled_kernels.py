"""What Triton's compiler makes of each kernel, as the product launches it for real models. None of it needs a GPU."""

import json
import os
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = [pytest.mark.triton, pytest.mark.slow, pytest.mark.timeout(900)]

MOST_LAUNCHES = {  # of one layer or pattern of layers, in a decode step of 256 rows and in any step
    "qwen3-8b": (11, 11),
    "qwen3-30b-a3b": (15, 15),
    "deepseek-v3": (27, 31),
    "gpt-oss-120b": (15, 15),
    "qwen3.5-9b": (24, 24),
    "gemma-4-e4b": (60, 60),
}

FAULTY_KERNELS = """
import json, torch, triton, triton.language as tl
from support import compile_triton

@triton.jit
def product(a, b, out, depth, ROWS: tl.constexpr):
    rows, steps = tl.arange(0, ROWS), tl.arange(0, 16)
    sums = tl.zeros((ROWS, ROWS), tl.float32)
    for start in range(0, depth, 16):
        left = tl.load(a + rows[:, None] * depth + start + steps[None, :])
        right = tl.load(b + rows[None, :] * depth + start + steps[:, None])
        sums = tl.dot(left, right, sums, input_precision="ieee")
    tl.store(out + rows[:, None] * ROWS + rows[None, :], sums)

def faults(dtype=torch.bfloat16, rows=64, **options):
    compile_triton.binaries.clear()
    x = torch.empty(16, dtype=dtype)
    product[(1,)](x, x, x, 1024, rows, **options)
    (binary,) = compile_triton.binaries.values()
    return compile_triton.faults_of(compile_triton.facts_of(binary), 90)

compile_triton.compile_without_a_gpu(90)
mistakes = [{}, {"num_stages": 1}, {"dtype": torch.float32, "rows": 32}, {"num_warps": 2}]
mistakes += [{"num_warps": 2, "maxnreg": 32}]
print(json.dumps([faults(**mistake) for mistake in mistakes]))
"""


def json_from(*arguments):
    """Runs Python with Triton's compiler in place of its interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=environment))


@pytest.fixture(scope="module", params=["80", "90"])
def compiled(request):
    return json_from(ROOT / "tests/support/compile_triton.py", request.param, "--json")


def test_every_kernel_is_compiled(compiled):
    assert sorted({binary["name"] for binary in compiled["binaries"]}) == compiled["kernels"]


def test_no_kernel_spills_or_multiplies_without_tensor_cores_or_waits_for_all_its_loads(compiled):
    assert [binary for binary in compiled["binaries"] if binary["faults"]] == []


def test_attention_and_the_matrix_product_have_their_products_in_a_loop(compiled):
    """Without this, a change in the compiler's output could hide every fault."""
    in_loops = {binary["name"] for binary in compiled["binaries"] if binary["in_flight"]}
    assert in_loops >= {"attention_kernels.attend", "matmul.linear"}
    assert all(binary["in_flight"] for binary in compiled["binaries"] if binary["name"] in in_loops)


@pytest.mark.parametrize("model", MOST_LAUNCHES)
def test_a_layer_makes_few_launches(compiled, model):
    launches = compiled["launches"][model]
    in_decode, in_any_step = MOST_LAUNCHES[model]
    assert 0 < launches["decode"] <= in_decode and max(launches.values()) <= in_any_step


@pytest.mark.parametrize("model", ["qwen3-8b", "qwen3-30b-a3b"])
def test_the_self_check_runs_the_binaries_that_serve(compiled, model):
    serving = [binary for binary in compiled["binaries"] if model in binary["users"]]
    missed = {binary["name"] for binary in serving if f"self-check of {model}" not in binary["users"]}
    assert serving and missed <= {"rowwise.gated_activation", "moe.combine"}  # it has other widths for these


def test_each_kind_of_fault_is_found(tmp_path):
    script = tmp_path / "faulty.py"  # Triton reads a kernel's source from its file
    script.write_text(FAULTY_KERNELS)
    sound, one_stage, float32, two_warps, few_registers = json_from(script)
    assert sound == []
    assert one_stage == ["waits for all its loads in a loop of products"]
    assert float32 == ["multiplies without tensor cores"]
    assert two_warps == ["has no wgmma where its tile allows it"]
    assert "spills registers" in few_registers
