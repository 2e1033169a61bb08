"""Builds a network on the meta device, to validate its settings and size."""

import logging
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as hooks

from backbone.vit import ViT
from utils.engine.checkpoint.rng_state import preserve_rng_state
from utils.engine.learner import BaseLearner
from utils.engine.settings import LearnerSettings
from utils.system import limits
from utils.system.errors import UserError


def build_meta_network(learner_class: type[BaseLearner], settings: LearnerSettings) -> Any:
    """Return the network of `learner_class` without storage. Raise if it exceeds a size limit."""
    parameter_counter = count(1)
    without_weights = {"pretrained": False, "backbone_weights": None}
    pretrained_names: set[str] = set()

    def record_pretrained_names(parent: nn.Module, name: str, child: nn.Module) -> None:
        """Record a ViT's parameters when its stem is set. Later ones belong to the method."""
        if isinstance(parent, ViT) and name == "stem":
            pretrained_names.update(
                dict(parent.named_parameters()), dict(child.named_parameters(name))
            )

    def check_parameter_count(*_: object) -> None:
        limits.check_limit(
            next(parameter_counter), limits.MAX_NETWORK_TENSORS, "the network reaches {} tensors"
        )

    previous_disable_level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # the real build repeats these, into the log
    try:
        with (
            torch.device("meta"),
            preserve_rng_state(),
            hooks.register_module_parameter_registration_hook(check_parameter_count),
            hooks.register_module_module_registration_hook(record_pretrained_names),
        ):
            network = learner_class.build_network(settings.model_copy(update=without_weights))
    except (RuntimeError, TypeError) as error:
        if "overflow" not in str(error).lower():  # torch has no class for this
            raise
        raise UserError("the settings ask for a tensor too large for torch to count") from None
    finally:
        logging.disable(previous_disable_level)
    _check_size(network, pretrained_names, settings)
    return network


def _check_size(network: nn.Module, pretrained_names: set[str], settings: LearnerSettings) -> None:
    """Raise if the tensors other than the ViTs' `pretrained_names` have too many values."""
    vits = (module for module in network.modules() if isinstance(module, ViT))
    exempt_ids = {
        id(parameter)
        for vit in vits
        for name, parameter in vit.named_parameters()
        if name in pretrained_names
    }
    tensors = [*network.named_parameters(), *network.named_buffers()]
    method_tensors = {name: tensor for name, tensor in tensors if id(tensor) not in exempt_ids}
    if method_tensors:
        name, largest = max(method_tensors.items(), key=lambda item: item[1].numel())
        keys = [
            key
            for key, value in settings
            if isinstance(value, int) and value == max(largest.shape, default=0)
        ]
        cause = f'"{keys[0]}"' if keys else f"{name} of shape {list(largest.shape)}"
        value_count = sum(tensor.numel() for tensor in method_tensors.values())
        message = f"{cause} brings the network to {{}} values beside the ViT"
        limits.check_limit(value_count, limits.MAX_NETWORK_VALUES, message)
