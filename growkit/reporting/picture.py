"""A picture of the channel graph: layers in the order they run, and the groups that tie them together."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from growkit.errors import CheckpointError, refusing
from growkit.reporting.channels import ChannelGraph
from growkit.store.files import atomic

_GROWS, _HELD = "#1b7f5c", "#b0483a"
_INCHES_A_ROW = 0.17
_LARGEST_SIDE = 150  # inches
# In the metadata of each picture, so that only such a picture is ever replaced.
_MARK = "Drawn by growkit inspect"


def _layer(tensor: str) -> str:
    return tensor.rpartition(".")[0] or tensor


def check_target(path: Path) -> None:
    with refusing(CheckpointError, f"can't write {path}"):
        if path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()):
            raise CheckpointError(f"{path} exists, and growkit did not draw it; choose another name")


def draw(graph: ChannelGraph, title: str, path: Path) -> None:
    """A row for each layer, and a vertical line for each group; groups that don't overlap share a lane."""
    members = {_layer(tensor) for group in graph.groups for tensor, _ in group.members}
    used = (_layer(str(node.target)) for node in graph.fx.nodes if node.op == "get_attr")
    rows = {
        layer: row for row, layer in enumerate(layer for layer in dict.fromkeys(used) if layer in members)
    }
    spans = sorted(
        ((sorted({rows[_layer(tensor)] for tensor, _ in group.members}), group) for group in graph.groups),
        key=lambda span: (span[0][0], -span[0][-1]),
    )
    figure = Figure()
    axes = figure.add_subplot()
    lane_ends: list[int] = []
    for places, group in spans:
        lane = next((index for index, end in enumerate(lane_ends) if end < places[0]), len(lane_ends))
        lane_ends[lane : lane + 1] = [places[-1]]
        colour = _HELD if group.held else _GROWS
        writers = {rows.get(layer) for layer in group.writers}
        axes.plot([lane, lane], [places[0], places[-1]], color=colour, linewidth=1.5, zorder=2)
        faces = [colour if place in writers else "white" for place in places]
        axes.scatter([lane] * len(places), places, s=26, facecolors=faces, edgecolors=colour, zorder=3)
        axes.annotate(str(group.width), (lane, places[0]), (6, -3), textcoords="offset points", fontsize=7)
    axes.set(xticks=[], xlim=(-0.5, max(len(lane_ends), 1) - 0.2), ylim=(len(rows), -1))
    axes.set_yticks(range(len(rows)), list(rows), fontsize=7, parse_math=False)
    axes.tick_params(length=0)
    axes.grid(axis="y", color="#e8e8e8", linewidth=0.6)
    axes.spines[:].set_visible(False)
    axes.set_title(title, loc="left", fontsize=10, parse_math=False)
    keys = {
        "grows": (_GROWS, _GROWS),
        "held": (_HELD, _HELD),
        "writes": ("k", "k"),
        "follows": ("k", "white"),
    }
    handles = [Line2D([], [], color=edge, marker="o", mfc=face, linestyle="") for edge, face in keys.values()]
    axes.legend(handles, keys, loc="upper left", bbox_to_anchor=(1, 1), fontsize=7, frameon=False)
    width, height = 1.5 + 0.55 * len(lane_ends), 1 + _INCHES_A_ROW * len(rows)
    figure.set_size_inches(min(width, _LARGEST_SIDE), min(height, _LARGEST_SIDE))
    check_target(path)
    with atomic(path) as file:
        kind = path.suffix[1:].lower()
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight", metadata={"Creator": _MARK})
