"""The question of which neurons carry a contrast, over any number of pairs."""

from typing import Any

from pathsum.api import workers
from pathsum.api.arguments import Prompt, TargetLike, Tokens
from pathsum.api.contrasts import NO_FUNCTIONS
from pathsum.api.experiments import check_holdout, neuron_experiment
from pathsum.api.reading import Many, read_many
from pathsum.circuits.search import find_neurons
from pathsum.edits.replacements import ABLATIONS
from pathsum.errors import PathsumError, check_choice, check_count
from pathsum.many.columns import Columns
from pathsum.many.question import Question
from pathsum.model.chat import Chat
from pathsum.model.loading import Loaded
from pathsum.questions.circuit import FoundNeurons

_TOP = 100


class NeuronCircuits:
    """A part of `Model`."""

    _loaded: Loaded

    def neurons(
        self,
        prompts: Many,
        *,
        top: int | None = None,
        target: TargetLike | None = None,
        versus: Tokens | None = None,
        contrast: Prompt | None = None,
        ablation: str = "contrast",
        holdout: float | None = None,
        client: Any = None,
        at: int | str = -1,
        raw: bool = False,
        bos: bool = True,
        chat: Chat = False,
        metric: str | None = None,
        columns: Columns | None = None,
        multi_token: str | None = None,
    ) -> FoundNeurons:
        """Find the few neurons that make the difference between prompts and their contrasts.

        They are then tested on the real model: with only them kept, and with only them replaced.

        Every prompt needs a contrast. The other arguments are as in `circuit`.

        Args:
            top: How many neurons to choose. The default is 100. Smaller numbers are measured too.
            ablation: What the other neurons hold: their "contrast" values, their "mean" or "zero".
            holdout: The share of the prompts that is kept for the test, as in `circuit`.
        """
        model = self._loaded
        count = sum(model.weights.neuron_counts().values())
        top = min(_TOP, count) if top is None else top
        check_count("top", top, count)
        check_holdout(holdout)
        check_choice("ablation for a circuit", ablation, ABLATIONS)
        if callable(metric):
            raise PathsumError(NO_FUNCTIONS)
        question = Question(
            None, target, versus, contrast, at=at, raw=raw, bos=bos, chat=chat, metric=metric
        )
        read = read_many(model, prompts, question, columns, multi_token)
        with workers.spreading(model, client) as spread:
            experiment = neuron_experiment(model, read, question, ablation, spread)
            return FoundNeurons(experiment, read, find_neurons(experiment, top, holdout))
