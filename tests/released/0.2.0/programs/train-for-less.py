import torch
from transformers import LlamaConfig, LlamaForCausalLM

import growkit

config = LlamaConfig(
    vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=4, num_attention_heads=2
)
model, ids, steps = LlamaForCausalLM(config), torch.randint(256, (4, 16)), 20
optimizer = torch.optim.AdamW(model.parameters())

schedule = growkit.GrowthSchedule(model, ids, steps)
for step in range(steps):
    schedule.begin_step(step, optimizer)
    model(ids, labels=ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
