"""A circuit that is written out: edges, or units that all see each other."""

from collections.abc import Sequence

from jaxtyping import Bool
from torch import Tensor

from pathsum.circuits.graph import Graph
from pathsum.circuits.sites import site_of
from pathsum.errors import PathsumError
from pathsum.linearised.units import INPUT, LOGITS
from pathsum.model.transformer import Transformer


def written_circuit(
    texts: Sequence[str], graph: Graph, weights: Transformer
) -> tuple[Bool[Tensor, "receiver sender"], list[str]]:
    """The edges that are named, and all those among the units that are named. Then any note."""
    sites = [site_of(text, graph, weights) for text in texts]
    for site in sites:
        partial = any(place.where or not place.is_output for place in site.places)
        if partial or site.path or site.neuron_edges:
            raise PathsumError(
                f"{site.name[:80]} cannot be part of a circuit, whose edges join whole heads and "
                "MLPs at all positions. Give heads and MLPs (L9H9, M0), or edges (L8H6 -> L9H9:Q), "
                "with no @."
            )
    named = [
        (receiver, graph.senders[sender.unit])
        for site in sites
        for sender, receivers in site.edges
        for receiver in receivers
    ]
    keep, notes = graph.mask(named), []
    units = {place.unit for site in sites for place in site.nodes}
    if units and weights.has_mlps and not any(unit.kind == "mlp" for unit in units):
        units |= {unit for unit in graph.senders if unit.kind == "mlp"}
        notes.append(
            "The circuit names no MLP, so all are kept. Name some, such as M0, to keep only those."
        )
    if units:
        units |= {INPUT, LOGITS}
        receives = keep.new_tensor([receiver.whole in units for receiver in graph.receivers])
        sends = keep.new_tensor([sender in units for sender in graph.senders])
        keep |= graph.edges & receives[:, None] & sends
    return keep, notes
