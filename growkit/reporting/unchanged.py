"""Account for the layers that a growth neither changed nor held."""

from collections.abc import Collection

from growkit.reporting.report import Report
from growkit.trace.graph import Trace


def _layer(parameter: str) -> str:
    return (
        parameter.partition(".parametrizations.")[0]
        if ".parametrizations." in parameter
        else parameter.rpartition(".")[0] or parameter
    )


def unchanged_layers(
    trace: Trace, resized: Collection[str], report: Report, held: Collection[str]
) -> dict[str, str]:
    """Why each of them stays as it is. `held` are the layers that held groups run through."""
    changed = {*map(_layer, resized), *report.layers}
    reasons = {}
    for name in trace.parameters:
        if name not in trace.state_nodes:
            layer = _layer(name)
            reasons[name if layer in trace.calls else layer] = "no path through the model reaches it"
        elif _layer(name) not in changed and _layer(name) not in held:
            reasons[_layer(name)] = (
                "it touches no channels that a layer writes" if report.groups else "it was not chosen"
            )
    return reasons
