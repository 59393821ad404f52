"""The time and memory of `growkit expand --experts`, beside mergekit-moe. Needs 8 GB in the scratch folder.

python benchmarks/experts_cost.py PATH/TO/mergekit-moe
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from expand_cost import IMPORTS, write_llama
from timing import GROWKIT, best_costs
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("mergekit", type=Path)
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_llama(folder / "dense", options.layers, width=1536, inner=4864, shards=2)
        words = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, unk_token="<unk>"))
        tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
        tokenizer.save_pretrained(folder / "dense")
        shard = max(file.stat().st_size for file in (folder / "dense").glob("*.safetensors"))
        recipe = {"base_model": "dense", "gate_mode": "random", "experts": [{"source_model": "dense"}] * 8}
        (folder / "recipe.yaml").write_text(
            json.dumps(recipe | {"dtype": "bfloat16", "experts_per_token": 2})
        )
        mergekit = [
            options.mergekit.absolute(),
            "recipe.yaml",
            "new",
            "--i-understand-this-is-not-useful-without-training",
        ]
        commands = {
            "growkit's imports": [sys.executable, "-c", IMPORTS],
            "growkit": [*GROWKIT, "expand", "dense", "--experts=8", "-o", "new"],
            "mergekit-moe": mergekit,
            "mergekit-moe, with shards of that size": [*mergekit, f"--out-shard-size={shard}"],
        }
        for name, cost in best_costs(commands, folder).items():
            sizes = cost.written_gb
            wrote = f"; wrote {sum(sizes):.2f} GB, in shards of up to {max(sizes):.2f} GB" if sizes else ""
            print(f"{name}: {cost}{wrote}")


if __name__ == "__main__":
    main()
