"""Runs vLLM for `throughput.py`, in the Python that `install-vllm` makes: a line of JSON in, and one out."""

import json
import os
import sys

if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # vLLM logs to standard output
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_CPU_KVCACHE_SPACE": "4",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
    }
    import vllm

    options = {"max_model_len": 2048, "enable_prefix_caching": True} | json.loads(sys.argv[2])
    engine = vllm.LLM(sys.argv[1], **options)
    for line in sys.stdin:
        work, settings, is_first_turn = json.loads(line)
        if is_first_turn:
            engine.reset_prefix_cache()
        params = [vllm.SamplingParams(max_tokens=n, logprobs=0, detokenize=False, **settings) for _, n in work]
        results = engine.generate([{"prompt_token_ids": prompt} for prompt, _ in work], params, use_tqdm=False)
        samples = [result.outputs[0] for result in results]
        logprobs = [each[token].logprob for token, each in zip(samples[0].token_ids, samples[0].logprobs, strict=True)]
        print(json.dumps([[list(sample.token_ids) for sample in samples], logprobs]), file=answers, flush=True)
