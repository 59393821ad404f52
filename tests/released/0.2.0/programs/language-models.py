from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("wide", dtype="float32")
tokenizer = AutoTokenizer.from_pretrained("wide")

ids = tokenizer("A wider model has room to learn more.")["input_ids"]
examples = [{"input_ids": ids, "labels": ids}] * 8
settings = TrainingArguments("tuned", max_steps=3, learning_rate=1e-5, report_to=[])
Trainer(model, settings, train_dataset=examples).train()
model.save_pretrained("tuned")

import torch

import growkit

wider = growkit.expand(model, {"input_ids": torch.tensor([ids])}, channels=64)
growkit.save(wider, "wider")
assert AutoModelForCausalLM.from_pretrained("wider").config.hidden_size > model.config.hidden_size
