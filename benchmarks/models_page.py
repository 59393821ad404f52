"""Write docs/models.md, with the answers, and docs/model-sweeps.md, with the tables, from the sweeps."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import median

from sweep import Row, read

# Holds that a better tool could lift. The others follow from the model's mathematics.
GAPS = ("fixed_size", "constant", "no_rule", "verification")
TITLES = {
    "torchvision": "torchvision",
    "timm": "timm, one of each family",
    "transformers": "transformers",
    "multimodal": "transformers, with images or sound",
}
INTRODUCTION = """\
# Supported models

growkit has rules for operations, not for models, so a model that is not listed here most likely grows too.
To find out, run `growkit inspect MODEL`, or `growkit expand MODEL --blocks 2 --dry-run`."""
METHOD = """\
## Method

Each model has random weights, even in its norms and zero-initialised layers. It is widened by 8 channels,
and deepened by 2 blocks, or by 4 if it takes images or sound.

- *Exact*: on inputs that growkit has not seen, the outputs are within 1e-4 of their scale in float32,
  or failing that within 1e-6 in float64. A deepened model is saved and opened again first.
- *Alive*: in three training steps every new row and column gets gradient, and no two channels stay equal.
  In a new block, every weight tensor gets gradient.
- *Grown*: the share of the weight tensors, those of two or more axes, that changed shape.
- With *images or sound*, growkit gets an example of text alone where the model runs on that. Both growths
  are saved, opened again and compared on each other kind of input. One backward pass on those has to move
  a weight of each new block. New channels are not trained in this sweep.

Both pages are generated from `benchmarks/results/`:

```
python benchmarks/sweep_torchvision.py; python benchmarks/sweep_timm.py
python benchmarks/sweep_transformers.py; python benchmarks/sweep_multimodal.py
python benchmarks/sweep_siblings.py; python benchmarks/models_page.py
```"""
TABLES = """\
# Every swept model

[Supported models](models.md) has the totals and the [method](models.md#method). *Held* is the number of
groups for each [cause](own-model.md#when-a-group-is-held), with the commonest reason. The model's inputs and
outputs, and axes that are not channels, are left out."""
REMARKS = {"dead": "**Not all alive.** ", "wrong": "**Wrong.** ", "crash": "**Crashed.** "}


def held(row: Row) -> str:
    counts: Counter[str] = Counter()
    reasons: dict[str, str] = {}
    for count, cause, reason, *_ in row.get("held", ()):
        if cause != "structure":
            counts[cause] += count
            reason = reason.removeprefix("its size is tied to a width that is held: ")
            reasons.setdefault(cause, re.sub(r" in (?!a )(the top module|[\w.]+)(?=[ ,]|$)", "", reason))
    return REMARKS.get(row["status"], "") + "; ".join(
        f"{count} `{cause}`: {reasons[cause]}" for cause, count in counts.most_common()
    )


def share(row: Row) -> str:
    return f"{row.get('share', 0):.0%}"


def table(columns: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *lines))


def torchvision() -> list[str]:
    rows = list(read("torchvision").values())
    kinds = ", ".join(
        f"{count} {kind}" for kind, count in Counter(row.get("kind") for row in rows).most_common()
    )
    partial = [row for row in rows if row.get("share") != 1 or row["status"] != "ok"]
    return [
        "## torchvision",
        f"The models: {kinds}. In {len(rows) - len(partial)}, every weight tensor grows. The others:",
        table(("model", "grown", "held"), ((row["name"], share(row), held(row)) for row in partial)),
    ]


def timm() -> list[str]:
    rows = sorted(read("timm").values(), key=lambda row: row.get("family", ""))
    complete = sum(
        row["status"] in ("ok", "dead") and not any(cause in GAPS for _, cause, *_ in row["held"])
        for row in rows
    )
    gaps = ", ".join(f"`{cause}`" for cause in GAPS)
    return [
        "## timm",
        "One small model from each family. "
        f"In {complete}, every group that has an exact fill grows: none is held as one of {gaps}.",
        table(
            ("family", "model", "grown", "held"),
            ((row.get("family", ""), row["name"], share(row), held(row)) for row in rows),
        ),
    ]


def transformers() -> list[str]:
    rows = list(read("transformers").values())
    decoders = sum(row.get("kind") == "decoder" for row in rows)

    def line(row: Row) -> tuple[str, ...]:
        changes = ", ".join(f"{key} {old}→{new}" for key, (old, new) in row.get("config", {}).items())
        loader = "transformers" if row.get("native") else "growkit"
        return row["name"], share(row), loader, changes, held(row)

    return [
        "## transformers",
        f"Tiny configurations, {decoders} of them decoder-only. "
        f"{sum(bool(row.get('native')) for row in rows)} reload in stock transformers. Groups that the "
        "config can't state are held here; "
        "[`--no-native`](language-models.md#what-the-config-cant-state) grows more.",
        table(("class", "grown", "reloads in", "config", "held"), map(line, rows)),
    ]


def multimodal() -> list[str]:
    def result(row: Row, grew: str) -> str:
        if row["status"] == "refused":
            return f"refused: {row['why']}"
        return REMARKS.get(row["status"], "") + grew + ("" if row.get("native") else ", in growkit's format")

    def line(row: Row) -> tuple[str, ...]:
        depth = row.get("depth", row)
        lists = Counter(path.rpartition(".")[0].removeprefix("model.") for path in depth.get("layers", ()))
        places = ", ".join(f"{count} in `{path}`" for path, count in lists.items())
        return row["name"], ", ".join(row.get("inputs", ())), result(row, share(row)), result(depth, places)

    return [
        "## Images and sound",
        "Tiny configurations. Unless the table says otherwise, stock transformers opens the result.",
        table(("family", "compared on", "grown", "new blocks"), map(line, read("multimodal").values())),
    ]


def totals() -> list[str]:
    def line(title: str) -> tuple[str, ...]:
        rows = list(read(title).values())
        width = Counter(row["status"] for row in rows)
        depth = Counter(row["depth"]["status"] for row in rows if "depth" in row)
        return (
            f"[{TITLES[title]}](model-sweeps.md#{title.replace('multimodal', 'images-and-sound')})",
            str(len(rows)),
            str(width["ok"] + width["dead"]),
            f"{median(row.get('share', 0) for row in rows):.0%}",
            f"{depth['ok']} of {depth.total() - depth['no blocks']}",
            str(width["wrong"] + width["crash"] + depth["wrong"]),
        )

    columns = ("sweep", "models", "widen exactly", "grown (median)", "deepen, of those with blocks")
    return [table((*columns, "wrong or crash"), map(line, TITLES))]


def siblings() -> list[str]:
    rows = list(read("siblings").values())
    rising = [row for row in rows if not row.get("falls")]
    wrong = sum(row["status"] not in ("ok", "refused") for row in rows)

    def result(row: Row) -> str:
        why = row.get("why", "").removeprefix("the target can't be reached exactly: ")
        why = re.sub(r'\. init="random".*', "", why)
        faults, _, nearest = why.partition(". At fault: " if ". At fault: " in why else ". Nearest are ")
        first = re.sub(
            r" in [\w.]+(?= reads| needs| regroups|, [^.]*(?:,|$)|, \w+ )", "", faults.partition(";")[0]
        )
        return REMARKS.get(row["status"], "") + first + (f". {nearest}" if "At fault" in why else "")

    def pair(row: Row) -> str:
        return re.sub(r" -> (\w+:)?", " → ", row["name"])

    return [
        "## Siblings",
        f"[`--like`](like.md) on {len(rows)} pairs of published models: {wrong} are wrong, dead or crash. "
        f"Of the {len(rising)} in which no size falls, {sum(row['status'] == 'ok' for row in rising)} are "
        "reached. The result is loaded into the target's own class, and has to be exact there, with "
        "gradient for its new weights. transformers models have an eighth of their widths and a quarter of "
        "their blocks; the others have their real size.",
        "Reached: " + "; ".join(pair(row) for row in rows if row["status"] == "ok") + ".",
        table(
            ("refused", "a size falls", "why"),
            ((pair(r), "yes" * r.get("falls", 0), result(r)) for r in rows if r["status"] != "ok"),
        ),
    ]


def exceptions() -> list[str]:
    found: dict[str, list[str]] = {}
    for row in (row for title in TITLES for row in read(title).values()):
        for growth, result in (("Widening", row), ("Deepening", row.get("depth", row))):
            if result["status"] not in ("ok", "no blocks"):
                reason = result.get("why", "").partition(";")[0]
                reason = re.sub(r"a copy of .* return", "a copy of a block return", reason)
                remark = REMARKS.get(result["status"], f"Refused: {reason}").replace("*", "").strip()
                found.setdefault(f"{growth}. {remark}", []).append(row["name"])
    lines = ((", ".join(names), reason) for reason, names in found.items())
    return ["## The exceptions", "All others are exact and alive.", table(("models", "what happens"), lines)]


if __name__ == "__main__":
    pages = {
        "models.md": [INTRODUCTION, *totals(), *exceptions(), *siblings(), METHOD],
        "model-sweeps.md": [TABLES, *torchvision(), *timm(), *transformers(), *multimodal()],
    }
    for name, parts in pages.items():
        (Path(__file__).parents[1] / "docs" / name).write_text("\n\n".join(parts) + "\n")
