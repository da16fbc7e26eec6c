"""AdamW steps of a model shaped as Llama 3 8B, in bfloat16, for `systolic plan`. Several ranks shard it."""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import torch_systolic  # noqa: F401

config = LlamaConfig(
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=8,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to("tpu")
if int(os.environ.get("WORLD_SIZE", "1")) > 1:
    dist.init_process_group("tpu_dist")
    for module in (*model.model.layers, model):
        fully_shard(module)

optimizer = torch.optim.AdamW(model.parameters())
for _ in range(10):
    tokens = torch.randint(config.vocab_size, (1, 1024)).to("tpu")
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())
