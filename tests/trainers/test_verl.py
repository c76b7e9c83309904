"""Unmodified verl, from the venv that VERL_PYTHON names, in a network namespace that has only loopback."""

import contextlib
import json
import os
import secrets
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from support import ROOT, gaps, saved, tiny_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

pytestmark = [pytest.mark.verl, pytest.mark.timeout(900)]

ROLLOUT = "actor_rollout_ref.rollout"


def with_a_token_a_byte(model, folder):
    tokens = ["<pad>", "<s>", "<|im_end|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for m in messages %}<s>{{ m.content }}<|im_end|>{% endfor %}{{ '<s>' if add_generation_prompt }}"
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "<|im_end|>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special).save_pretrained(folder)
    return saved(model, folder)


def mixture_model():
    return tiny_model("qwen3_moe", vocab_size=259, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return with_a_token_a_byte(tiny_model(vocab_size=259), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return with_a_token_a_byte(mixture_model(), tmp_path_factory.mktemp("mixture"))


def run_isolated(home, *arguments, **variables):
    """Ray looks for a cloud's metadata service unless this file says that the cluster is local."""
    (home / "ray_bootstrap_config.yaml").write_text("{provider: {type: local}}")
    cache, mark = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")), secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as scratch, open(home / "log", "w") as log:  # short, as Ray puts sockets there
        variables |= {
            "HOME": home,
            "TMPDIR": scratch,
            "XDG_CACHE_HOME": cache,
            "HF_DATASETS_CACHE": scratch,
            "PYTHONPATH": ROOT,
            "HF_HUB_OFFLINE": 1,
            "GLOO_SOCKET_IFNAME": "lo",
            "RAY_USAGE_STATS_ENABLED": 0,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": 0,
            "RAY_worker_niceness": 0,
            "VERL_LOGGING_LEVEL": "WARN",  # at INFO, verl 0.9.1 crashes with hybrid_engine=false
            "ROLLOUT_TEST_RUN": mark,
            "SPT_NOENV": 1,  # or Ray's workers would write their titles over that mark
        }
        command = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-", os.environ["VERL_PYTHON"]]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        try:
            done = subprocess.run([*command, *arguments], env=environment, cwd=home, stdout=log, stderr=log)
        finally:
            for process in psutil.process_iter():
                with contextlib.suppress(psutil.Error):
                    if process.environ().get("ROLLOUT_TEST_RUN") == mark:
                        process.kill()
    assert done.returncode == 0, (home / "log").read_text()[-8000:]


def train(home, folder, *settings, steps=3):
    """Runs the example, and returns verl's metrics for each step."""
    common = (
        f"actor_rollout_ref.model.path={folder}",
        "actor_rollout_ref.actor.optim.lr=1e-2",
        f"{ROLLOUT}.temperature=0.7",
        f"+{ROLLOUT}.engine_kwargs.rollout={{threads:1,timeout:180}}",
        f"trainer.total_training_steps={steps}",
        "trainer.logger=[console,file]",
    )
    run_isolated(home, ROOT / "examples/verl_grpo/train.py", *common, *settings, VERL_FILE_LOGGER_PATH=home / "metrics")
    metrics = [json.loads(line)["data"] for line in (home / "metrics").read_text().splitlines()]
    assert len(metrics) == steps
    assert all(step["actor/grad_norm"] > 0.01 for step in metrics)
    return metrics


def assert_follows_the_actor(step):
    assert step["rollout_corr/log_ppl_abs_diff"] < 1e-5  # of a sample's mean logprob
    assert step["training/rollout_probs_diff_max"] < 1e-5


def test_hybrid_replicas_of_a_mixture_follow_the_actor(tmp_path, moe):
    settings = ("trainer.n_gpus_per_node=2", "actor_rollout_ref.actor.use_kl_loss=true")
    for step in train(tmp_path, moe, f"{ROLLOUT}.enable_rollout_routing_replay=true", *settings):
        assert_follows_the_actor(step)


def test_a_standalone_replica_on_two_nodes_follows_the_actor(tmp_path, folder):
    settings = (
        "trainer.v1.trainer_mode=separate_async",
        "trainer.v1.separate_async.num_warmup_batches=0",  # so that samples are of the newest weights
        "actor_rollout_ref.hybrid_engine=false",
        f"{ROLLOUT}.nnodes=2",
        f"{ROLLOUT}.tensor_model_parallel_size=2",
    )
    for step in train(tmp_path, folder, *settings):
        assert_follows_the_actor(step)
        assert step["training/off_policy/trajectory_staleness_worst/max"] == 0


def test_a_lora_adapter_on_two_ranks_follows_the_actor(tmp_path, folder):
    settings = ("trainer.n_gpus_per_node=2", f"{ROLLOUT}.tensor_model_parallel_size=2")
    for step in train(tmp_path, folder, "actor_rollout_ref.model.lora_rank=4", *settings):
        assert_follows_the_actor(step)


def test_asynchronous_training_distils_from_a_teacher(tmp_path, folder):
    teacher = "distillation.teacher_models.teacher_model"
    settings = (
        "trainer.v1.trainer_mode=colocate_async",
        f"{ROLLOUT}.temperature=1",
        *(f"distillation.{each}" for each in ("enabled=true", "nnodes=1", "n_gpus_per_node=1")),
        "distillation.distillation_loss.loss_mode=forward_kl_topk",
        "distillation.distillation_loss.topk=64",
        f"{teacher}.model_path={folder}",
        f"{teacher}.inference.tensor_model_parallel_size=1",
    )
    first, *later = train(tmp_path, folder, *settings)
    assert_follows_the_actor(first)
    assert first["actor/distillation/loss"] < 1e-5  # the teacher is the student before its first step
    assert all(step["actor/distillation/loss"] > 1e-2 for step in later)


def driven_model(seed):
    return tiny_model(seed=seed, vocab_size=259, rms_norm_eps=0.01)  # as the driver's override_config has it


@pytest.fixture(scope="module")
def seen(tmp_path_factory, folder, moe):
    home = tmp_path_factory.mktemp("driver")
    arguments = (folder, saved(driven_model(1), home / "second"), moe, home / "seen")
    run_isolated(home, ROOT / "tests/support/verl_driver.py", *arguments, VERL_PLATFORM="cpu")
    return json.loads((home / "seen").read_text())


def test_a_sync_aborts_samples_and_they_go_on_under_the_new_weights(seen):
    for output in seen["partial"]:
        sample = SimpleNamespace(prompt_ids=[5, 6, 7], token_ids=output["token_ids"], logprobs=output["log_probs"])
        is_old, is_new = (gaps(driven_model(seed), sample) < 1e-4 for seed in (0, 1))
        cut = int(is_old.cumprod(0).sum())
        assert 0 < cut < len(sample.token_ids) == 4000 and is_new[cut:].all()
        assert (output["extra_fields"]["min_global_steps"], output["extra_fields"]["max_global_steps"]) == (0, 7)


def test_requests_after_an_abort_wait_or_are_rejected(seen):
    assert seen["answered while closed"] == 0
    assert {(len(each["token_ids"]), each["stop_reason"]) for each in seen["parked"]} == {(2, "completed")}
    rejected = seen["rejected"]
    assert (rejected["token_ids"], rejected["stop_reason"]) == ([], "aborted")
    assert rejected["extra_fields"]["global_steps"] == 7


def test_under_full_determinism_siblings_differ_and_a_rerun_repeats(seen):
    first, again = ({tuple(each["token_ids"]) for each in seen[name]} for name in ("siblings", "siblings again"))
    assert len(first) == 4 and first == again


def test_a_teacher_request_scores_its_prompt(seen):
    ids, logprobs = (seen["scored"]["extra_fields"][name] for name in ("prompt_ids", "prompt_logprobs"))
    assert ids == [[token] for token in (*range(4, 40), 0)] and len(logprobs) == len(ids)
    sample = SimpleNamespace(prompt_ids=[3], token_ids=list(range(4, 40)), logprobs=[row[0] for row in logprobs[:-1]])
    assert gaps(driven_model(0), sample).max() < 1e-4


def test_a_teacher_request_gives_the_top_k_of_each_position(seen):
    ids, logprobs = (torch.tensor(seen["top-k"]["extra_fields"][name]) for name in ("prompt_ids", "prompt_logprobs"))
    truth = driven_model(0)(torch.arange(3, 39)[None]).logits[0].log_softmax(-1).topk(8)
    assert ids.shape == logprobs.shape == (37, 8) and torch.equal(ids[:-1], truth.indices)
    torch.testing.assert_close(logprobs[:-1], truth.values, atol=1e-4, rtol=0)


def test_routed_experts_are_those_that_transformers_chooses(seen):
    token_ids, experts = seen["routed"]
    scores = mixture_model()(torch.tensor([[5, 6, 7, *token_ids[:-1]]]), output_router_logits=True).router_logits
    assert experts == torch.stack(scores, dim=1).topk(2).indices.tolist()


def test_a_request_without_a_limit_keeps_within_verls_lengths(seen):
    assert len(seen["default length"]["token_ids"]) == 512 + 512 - 1000


def test_what_cannot_be_honoured_is_refused_by_name(seen):
    assert not {name: error for name, error in seen["refusals"].items() if name not in (error or "")}


def test_only_a_chosen_gpu_memory_utilization_fixes_the_engines_share():
    program = (
        "from trainer_bridge.verl.settings import RolloutConfig, engine_options\n"
        "for config in RolloutConfig(name='rollout'), RolloutConfig(name='rollout', gpu_memory_utilization=0.7):\n"
        "    options = engine_options(config, None, 'cuda')\n"
        "    print(options['gpu_memory_utilization'], options['colocated'])"
    )
    output = subprocess.check_output([os.environ["VERL_PYTHON"], "-c", program], cwd=ROOT, text=True)
    assert output.splitlines()[-2:] == ["None True", "0.7 True"]


def test_compute_dtype_overrides_the_dtype_of_a_float32_actor():
    program = (
        "from trainer_bridge.verl.settings import RolloutConfig, engine_options\n"
        "own = {'rollout': {'compute_dtype': 'bfloat16'}}\n"
        "config = RolloutConfig(name='rollout', dtype='auto', engine_kwargs=own)\n"
        "options = engine_options(config, 'float32', 'cpu')\n"
        "print(options['dtype'], options['compute_dtype'])"
    )
    output = subprocess.check_output([os.environ["VERL_PYTHON"], "-c", program], cwd=ROOT, text=True)
    assert output.splitlines()[-1] == "bfloat16 bfloat16"
