"""What it costs to run the model, which every estimate for many prompts is a multiple of."""

from pathsum.budget import Cost
from pathsum.model.transformer import Transformer


def cost_of_passes(
    weights: Transformer, tokens: float, *, edges: float = 0, memory: float = 0
) -> Cost:
    """Forward passes of so many tokens in all. Each token also sends a vector along `edges` edges."""
    products = len(weights.blocks) * weights.layer_size + edges * weights.width
    return Cost(2 * tokens * products, memory, weights.device)
