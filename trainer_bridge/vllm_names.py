"""TRL and verl both spell sampling settings as vLLM does."""

# The fields of `SamplingParams` that have the same name and meaning there.
AS_IN_VLLM = {
    *("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"),
    *("stop", "stop_token_ids", "ignore_eos", "seed"),
}
