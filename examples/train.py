"""Two steps of the demo's GRPO loop, against a private engine or, given a URL, one that is already serving.

rollout serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32
python examples/train.py http://127.0.0.1:30000
"""

import sys

import torch
from transformers import AutoModelForCausalLM

from trainer_bridge import RolloutClient, grpo

model = AutoModelForCausalLM.from_pretrained(grpo.MODEL, dtype=torch.float32)

with RolloutClient(sys.argv[1]) if sys.argv[1:] else RolloutClient.launch(model) as client:
    client.update_weights(model, version=0)
    for report in grpo.train(model, client, steps=2):
        print(f"version {client.status().version}: reward {report.reward:.2f}, logprob gap {report.logprob_gap:.0e}")
