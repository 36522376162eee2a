"""Commands about a model, with no prompt."""

import pathsum
from pathsum.cli.options import COMMON, Common, ModelName


def info(model: ModelName, /, *, length: int | None = None, common: Common = COMMON) -> None:
    """The model as it was read, its path counts, and the memory it needs. It downloads no weights.

    Parameters
    ----------
    length
        The number of tokens to count paths and memory for. The default is 15.
    """
    from pathsum.model.loading import load

    loaded = load(model, common.revision, common.device, common.dtype, download_weights=False)
    common.show(pathsum.Model(loaded).info(length))


COMMANDS = (info,)
