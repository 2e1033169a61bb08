"""The base class of learners whose network first computes a query with the frozen ViT."""

from torch import Tensor

from utils.engine.learner.gradient import GradientLearner
from utils.engine.loader import Batch


class QueryLearner(GradientLearner):
    """Its network takes an optional query, and also returns "query" and the loss term "penalty"."""

    def loss(self, batch: Batch) -> Tensor:
        outputs = self._network(batch.images)
        return self.masked_cross_entropy(outputs["logits"], batch.labels) + outputs["penalty"]

    def logits(self, batch: Batch) -> Tensor:
        """Return the network's logits. A test batch's query is computed once and then cached."""
        outputs = self._network(batch.images, batch.memo.get("query"))
        batch.memo["query"] = outputs["query"]
        return outputs["logits"]
