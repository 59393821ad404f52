"""Give SmolLM2 experts with the command, and hand it to transformers, Trainer, peft and llama.cpp.

Needs llama.cpp as handover.py does.
"""

import os
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from handover import QUESTION, TOKENS, expand, output_of
from pretrained import TEXTS, say

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [QUESTION, "Name three fruits.", "Why is the sky blue?"]


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def replies(model, tokenizer):
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    ids = model.generate(**prompts, max_new_tokens=TOKENS, do_sample=False)
    return tokenizer.batch_decode(ids[:, prompts["input_ids"].shape[1] :], skip_special_tokens=True)


def train(model, tokenizer, folder):
    """Take three steps, and return their losses."""
    rows = [{"input_ids": ids, "labels": ids} for ids in tokenizer([" ".join(TEXTS)]).input_ids]
    settings = {
        "max_steps": 3,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **settings), train_dataset=rows
    )
    trainer.train()
    return [round(entry["loss"], 2) for entry in trainer.state.log_history if "loss" in entry]


def in_transformers(folder):
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left"), load(folder)
    old, new = replies(load(NAME), tokenizer), replies(model, tokenizer)
    say(
        NAME,
        f"{type(model).__name__}: {sum(map(str.__eq__, old, new))} of {len(old)} greedy replies are the same",
    )
    blocks = [layer.mlp for layer in model.model.layers]
    routers = [block.gate.weight.detach().clone() for block in blocks]
    model.config.output_router_logits = True
    losses = train(model, tokenizer, folder / "run")
    moved = sum(not block.gate.weight.equal(router) for block, router in zip(blocks, routers, strict=True))
    apart = sum(len(set(block.experts.down_proj.sum((1, 2)).tolist())) == 4 for block in blocks)
    say(NAME, f"Trainer: losses {losses}; of {len(blocks)} blocks, {moved} routers moved")
    say(NAME, f"{apart} blocks have 4 distinct experts")
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    say(NAME, f"then with LoRA: losses {train(adapted, tokenizer, folder / 'run')}")


def in_llama_cpp(folder):
    converter, file = Path(os.environ["LLAMA_CPP"], "convert_hf_to_gguf.py"), folder / "F16.gguf"
    output_of(sys.executable, converter, folder, "--outtype", "f16", "--outfile", file)
    chat = ["-m", file, "-n", TOKENS, "--temp", 0, "-t", 1, "-c", 256, "--single-turn", "--jinja"]
    say(NAME, f"llama.cpp: {output_of('llama-completion', *chat, '-p', QUESTION).strip()!r}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        expand(NAME, grown := Path(scratch, "moe"), "--experts", "4", "--top-k", "2")
        in_transformers(grown)
        in_llama_cpp(grown)
