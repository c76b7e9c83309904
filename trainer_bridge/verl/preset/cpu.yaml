# @package _global_
# Runs a recipe on one machine without a GPU. docs/verl.md shows how to choose it.

actor_rollout_ref:
  model:
    override_config: {attn_implementation: sdpa}
    use_remove_padding: false
  actor:
    strategy: fsdp2
    use_torch_compile: false
    ppo_micro_batch_size_per_gpu: 4
    fsdp_config: &float32
      use_torch_compile: false
      mixed_precision: {param_dtype: fp32}
  ref:
    log_prob_micro_batch_size_per_gpu: 4
    fsdp_config: *float32
  rollout:
    name: rollout
    dtype: auto
    tensor_model_parallel_size: 1
    log_prob_micro_batch_size_per_gpu: 4
    agent: {num_workers: 1}
    checkpoint_engine: {backend: gloo, custom_backend_module: trainer_bridge.verl.gloo}

data: {dataloader_num_workers: 0}
reward: {num_workers: 1}
transfer_queue: {backend: {SimpleStorage: {num_data_storage_units: 1}}}

trainer:
  device: cpu
  n_gpus_per_node: 1
  logger: [console]
  # With more, verl sets old weights aside by moving them to the CPU, which here copies nothing.
  v1: {separate_async: {parameter_sync_step: 1}}

# Only numbers for Ray to schedule by. Each rank takes one "GPU".
ray_kwargs:
  ray_init: {num_cpus: 16, num_gpus: 4, include_dashboard: false}
