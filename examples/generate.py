"""Groups of samples from an embedded engine, each token with its logprob and weight version."""

from rollout import Engine, SamplingParams

prompts = [[{"role": "user", "content": question}] for question in ("What is 3 + 4?", "Name a river.")]

with Engine("HuggingFaceTB/SmolLM2-135M-Instruct") as engine:
    for group in engine.generate_as_completed(prompts, SamplingParams(n=4, max_tokens=24, seed=0)):
        for sample in group:
            print(f"version {sample.weight_versions[0]}, logprob {sum(sample.logprobs):6.1f}: {sample.text!r}")
