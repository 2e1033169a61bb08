"""The gradient step that all learners use."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from utils.engine import ranks
from utils.engine.checkpoint.serialization import State
from utils.engine.loader import Batch, BatchFunction
from utils.engine.training.compilation import force_eager_for_partial_batch
from utils.engine.training.cuda_graph import CudaGraphStep
from utils.system.errors import UserError

SGD_MOMENTUM = 0.9


class _LossModule(nn.Module):
    """Presents a loss function and its trainable parameters as a module, which DDP can wrap."""

    def __init__(self, compute_loss: BatchFunction, parameters: list[nn.Parameter]) -> None:
        super().__init__()
        self.compute_loss = compute_loss
        self.trainable_parameters = nn.ParameterList(parameters)

    def forward(self, batch: Batch) -> Tensor:
        return self.compute_loss(batch)


class TrainStep:
    """A new optimizer and its update step, which never synchronizes with the device.

    Args:
        compute_loss: Returns the mean loss of a batch.
        parameters: The parameters to update. Frozen ones are ignored.
        optimizer_name: "sgd", "adam" or "adamw".
        weight_decay: The optimizer's weight decay.
        dtype: The ViT's compute dtype. fp16 enables loss scaling.
        rate_factors: Multipliers of the learning rate for single parameters. The default is 1.
        after_step: Called without gradients after each update.
    """

    def __init__(
        self,
        compute_loss: BatchFunction,
        parameters: Iterable[nn.Parameter],
        optimizer_name: str,
        weight_decay: float,
        dtype: torch.dtype,
        rate_factors: Mapping[nn.Parameter, float] | None = None,
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        parameters_by_factor = defaultdict(list)
        for parameter in self._parameters:
            parameters_by_factor[(rate_factors or {}).get(parameter, 1.0)].append(parameter)
        groups = [
            {"params": members, "rate_factor": factor}
            for factor, members in parameters_by_factor.items()
        ]
        is_fp16 = dtype == torch.float16
        self.optimizer: torch.optim.Optimizer
        if optimizer_name == "sgd":
            # Fused SGD leaves its momentum uninitialized if the scaler skips the first step.
            self.optimizer = torch.optim.SGD(
                groups, momentum=SGD_MOMENTUM, weight_decay=weight_decay, fused=not is_fp16
            )
        else:
            optimizer_class = torch.optim.AdamW if optimizer_name == "adamw" else torch.optim.Adam
            self.optimizer = optimizer_class(groups, weight_decay=weight_decay, fused=True)
        self.scaler = torch.GradScaler(self._parameters[0].device.type, enabled=is_fp16)
        self._after_step = after_step
        self._graph_step: CudaGraphStep | None = None
        self._loss_module: nn.Module = _LossModule(compute_loss, self._parameters)
        if ranks.get_world_size() > 1:
            self._loss_module = DistributedDataParallel(self._loss_module)

    def enable_cuda_graph(self, list_mutable_tensors: Callable[[], list[Tensor]]) -> None:
        """Replay later steps as a CUDA graph where the device supports that."""
        if ranks.get_world_size() == 1:
            self._graph_step = CudaGraphStep(
                self._run_backward, self._parameters, list_mutable_tensors
            )

    def release_cuda_graph(self) -> None:
        """Free the memory of the captured graphs without waiting for the garbage collector."""
        self._graph_step = None

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the base rate, which each parameter multiplies by its factor."""
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]

    def step(self, batch: Batch) -> Tensor:
        """Update the parameters. Return a loss whose mean over the ranks is the global batch's."""
        loss = (self._graph_step or self._run_backward)(batch)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        with torch.no_grad():
            self._after_step()
        return loss

    def state_dict(self) -> State:
        """Return the tensors of the optimizer and the loss scaler."""
        states = self.optimizer.state_dict()["state"] | {"scaler": self.scaler.state_dict()}
        return {
            f"{owner}.{name}": torch.as_tensor(value)
            for owner, values in states.items()
            for name, value in values.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Load a result of `state_dict`."""
        states: dict[str, State] = defaultdict(dict)
        for key, value in state.items():
            owner, _, name = key.partition(".")
            states[owner][name] = value.clone()
        if scaler_state := states.pop("scaler", None):
            self.scaler.load_state_dict({name: t.item() for name, t in scaler_state.items()})
        optimizer_state = {int(index): values for index, values in states.items()}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": optimizer_state})

    def _run_backward(self, batch: Batch) -> Tensor:
        with force_eager_for_partial_batch(batch):
            loss = self._loss_module(batch) * batch.weight
            if ranks.get_world_size() == 1:
                self.scaler.scale(loss).backward()
            else:
                with warnings.catch_warnings():
                    # DDP warns about the class token's strides, in dimensions of size 1.
                    warnings.filterwarnings("ignore", "Grad strides do not match bucket view")
                    self.scaler.scale(loss).backward()
        return loss.detach()


def compute_mean_loss(losses: Sequence[Tensor], batch_sizes: Sequence[int], label: str) -> float:
    """Return the mean of `losses` over all samples and ranks. This synchronizes with the device.

    Raise a `UserError` that starts with `label` if the mean is not finite.
    """
    total = torch.stack(list(losses)).cpu().double() @ torch.tensor(batch_sizes).double()
    loss = sum(ranks.all_gather_object(total.item())) / ranks.get_world_size() / sum(batch_sizes)
    if not math.isfinite(loss):
        raise UserError(
            f'{label}: the loss is {loss}; lower the learning rate or set "precision" to "fp32"'
        )
    return loss
