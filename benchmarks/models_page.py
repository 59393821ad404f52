"""Write docs/models.md from the results of the three sweeps."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from sweep import Row, read

# Holds that a better tool could lift. The others follow from the model's mathematics.
GAPS = ("fixed_size", "constant", "no_rule", "verification")
INTRODUCTION = """\
# Supported models

growkit has rules for operations, not for models, so these sweeps are a sample of what it grows. This page is
generated from `benchmarks/results/`:

```
python benchmarks/sweep_torchvision.py; python benchmarks/sweep_timm.py
python benchmarks/sweep_transformers.py; python benchmarks/models_page.py
```

Each model has random weights, even in its norms and zero-initialised layers, and grows by 8 channels.

- *Exact*: on inputs that `expand` has not seen, its outputs are within 1e-4 of their scale in float32,
  or failing that within 1e-6 in float64.
- *Alive*: in three training steps every new row and column gets gradient, and no two channels stay equal.
- *Grown*: the share of its weight tensors, those of two or more axes, that changed shape.
- *Held*: the number of groups for each [cause](own-model.md#when-a-group-is-held), with the commonest reason.
  The model's inputs and outputs, and axes that are not channels, are left out.
"""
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


def tally(rows: Sequence[Row]) -> str:
    found = Counter(row["status"] for row in rows)
    grown = found["ok"] + found["dead"]
    return (
        f"Of {len(rows)}, {grown} grow and are exact, and {found['ok']} of those are wholly alive. "
        f"{found['wrong']} are wrong and {found['crash']} crash."
    )


def torchvision() -> list[str]:
    rows = list(read("torchvision").values())
    kinds = ", ".join(
        f"{count} {kind}" for kind, count in Counter(row.get("kind") for row in rows).most_common()
    )
    partial = [row for row in rows if row.get("share") != 1 or row["status"] != "ok"]
    return [
        "## torchvision",
        f"The models: {kinds}. {tally(rows)} "
        f"In {len(rows) - len(partial)}, every weight tensor grows. The others:",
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
        f"One small model from each family. {tally(rows)} "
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
        f"Tiny configurations, {decoders} of them decoder-only. {tally(rows)} "
        f"{sum(bool(row.get('native')) for row in rows)} reload in stock transformers. Groups that the "
        "config can't state are held here; "
        "[`--no-native`](language-models.md#what-the-config-cant-state) grows more.",
        table(("class", "grown", "reloads in", "config", "held"), map(line, rows)),
    ]


def blocks() -> list[str]:
    sweeps = {
        title: [row for row in read(title).values() if "depth" in row]
        for title in ("torchvision", "timm", "transformers")
    }
    counts = {title: Counter(row["depth"]["status"] for row in rows) for title, rows in sweeps.items()}
    others: dict[str, list[str]] = {}
    for row in (row for rows in sweeps.values() for row in rows):
        if (depth := row["depth"])["status"] not in ("ok", "no blocks"):
            reason = depth.get("why", "").partition(";")[0]
            reason = re.sub(r"a copy of .* return", "a copy of a block return", reason)
            others.setdefault(REMARKS.get(depth["status"], "") + reason, []).append(row["name"])
    return [
        "## Blocks",
        "`deepen(blocks=2)` on the same models. It passes if the saved and reloaded model is exact, and "
        "every new weight tensor gets gradient within three steps.",
        table(
            ("sweep", "have block lists", "pass", "refused"),
            (
                (title, *map(str, (found.total() - found["no blocks"], found["ok"], found["refused"])))
                for title, found in counts.items()
            ),
        ),
        table(("the others", "why"), ((", ".join(names), reason) for reason, names in others.items())),
    ]


if __name__ == "__main__":
    parts = [INTRODUCTION.rstrip(), *torchvision(), *timm(), *transformers(), *blocks()]
    (Path(__file__).parents[1] / "docs" / "models.md").write_text("\n\n".join(parts) + "\n")
