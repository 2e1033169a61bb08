"""Adapts a PILOT checkout to the benchmarks in memory. Its files are not modified."""

import ast
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader
from torchvision import transforms

RESIZED_MODULES = ("backbone.", "utils.inc_net", "utils.data", "timm.models.vision_transformer")


class VitSizeRewriter(ast.NodeTransformer):
    """Replaces the literals of ViT-B/16's width, head count and image size."""

    def __init__(self, width: int, head_count: int, img_size: int) -> None:
        self._replacements = {768: width, 224: img_size}
        self._head_count = head_count

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if type(node.value) is int:
            node.value = self._replacements.get(node.value, node.value)
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        self._replace_head_count(node.arg, node.value)
        return self.generic_visit(node)

    def visit_arguments(self, node: ast.arguments) -> ast.AST:
        for argument, default in zip(node.args[::-1], node.defaults[::-1], strict=False):
            self._replace_head_count(argument.arg, default)
        return self.generic_visit(node)

    def _replace_head_count(self, name: str | None, value: ast.AST) -> None:
        if name == "num_heads" and isinstance(value, ast.Constant) and value.value == 12:
            value.value = self._head_count


def get_pilot_args(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with its "device", which is "cuda" or "cpu", in PILOT's notation."""
    return {**config, "device": ["0"] if config["device"] == "cuda" else [-1]}


def resize_vit(width: int, head_count: int, img_size: int) -> None:
    """Give every ViT that PILOT builds these sizes. Call this before timm is imported."""
    assert "timm" not in sys.modules
    get_code = SourceFileLoader.get_code

    def get_rewritten_code(loader: SourceFileLoader, name: str) -> Any:
        if not name.startswith(RESIZED_MODULES):
            return get_code(loader, name)
        tree = ast.parse(loader.get_data(loader.path))
        tree = VitSizeRewriter(width, head_count, img_size).visit(tree)
        return compile(tree, loader.path, "exec")

    SourceFileLoader.get_code = get_rewritten_code  # type: ignore[assignment]


def replace_pretrained_weights(weights: dict[str, Tensor] | None) -> None:
    """Make timm load `weights` in place of a download. With None, the weights stay random."""

    def load_weights(model: Any, **_: Any) -> None:
        if weights is None:
            return
        pos_embed = weights["pos_embed"]
        if pos_embed.shape != model.pos_embed.shape:  # L2P's prompts also have positions
            resize = sys.modules[type(model).__module__].resize_pos_embed
            grid_size = model.patch_embed.grid_size
            pos_embed = resize(pos_embed, model.pos_embed, model.num_prefix_tokens, grid_size)
        model.load_state_dict(weights | {"pos_embed": pos_embed}, strict=False)

    helpers: Any = import_module("timm.models.helpers")
    helpers.load_pretrained = helpers.load_custom_pretrained = load_weights


def autocast_blocks(device_type: str, is_enabled: Callable[[], bool] = lambda: True) -> None:
    """Run the ViT blocks that are imported later under bf16 autocast while `is_enabled()`.

    Heads and losses stay in fp32.
    """

    def wrap_block(module_class: Any) -> None:
        if module_class.__name__ != "Block":
            return
        fp32_forward = module_class.forward
        bf16_forward = torch.autocast(device_type, torch.bfloat16)(fp32_forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            return (bf16_forward if is_enabled() else fp32_forward)(*args, **kwargs)

        module_class.forward = forward

    torch.nn.Module.__init_subclass__ = classmethod(wrap_block)  # type: ignore


def replace_dataset(images_file: str, augment: bool) -> None:
    """Serve the arrays in `images_file` for any `dataset`, with the small protocol's transforms."""
    stored = torch.load(images_file)
    img_size = stored["img_size"]
    test_transforms = [transforms.Resize(img_size)]
    train_transforms = [transforms.RandomResizedCrop(img_size), transforms.RandomHorizontalFlip()]
    dataset = SimpleNamespace(
        **{name: array.numpy() for name, array in stored["arrays"].items()},
        class_order=np.unique(stored["arrays"]["train_targets"].numpy()).tolist(),
        download_data=lambda: None,
        use_path=False,
        train_trsf=train_transforms if augment else test_transforms,
        test_trsf=test_transforms,
        common_trsf=[transforms.ToTensor(), transforms.Normalize(stored["mean"], stored["std"])],
    )
    vars(import_module("utils.data_manager"))["_get_idata"] = lambda *_: dataset


def disable_loader_workers(should_disable: Callable[[Any], bool] = lambda _: True) -> None:
    """Load in the main process each `dataset` for which `should_disable(dataset)` is true."""
    initialize = DataLoader.__init__

    def initialize_loader(loader: Any, dataset: Any, *args: Any, **kwargs: Any) -> None:
        if should_disable(dataset):
            kwargs["num_workers"] = 0
        initialize(loader, dataset, *args, **kwargs)

    DataLoader.__init__ = initialize_loader  # type: ignore


def patch_jit_script() -> None:
    """Let timm 0.6 import under torch 2.16, which lacks `torch.jit.script`. No ViT uses it."""
    vars(torch.jit).setdefault("script", lambda function: function)


def patch_cpu_training() -> None:
    """Let PILOT's CODA-Prompt and DGR train on a CPU.

    CODA-Prompt adds in place to a leaf tensor, which works only after a copy to a GPU. DGR calls
    `Tensor.cuda`.
    """
    zeros = torch.zeros

    def create_zeros(*args: Any, **kwargs: Any) -> Tensor:
        tensor = zeros(*args, **kwargs)
        return tensor.clone() if tensor.requires_grad else tensor

    torch.zeros = create_zeros
    torch.Tensor.cuda = lambda tensor: tensor  # type: ignore


def patch_learners(device_type: str) -> None:
    """Make all of PILOT's learners run. On a CPU, loader workers would take the ViT's cores."""
    if device_type == "cpu":
        patch_cpu_training()
        disable_loader_workers()
    import_module("models.base").BaseLearner._compute_class_mean = _compute_class_means


def _compute_class_means(learner: Any, data_manager: Any) -> None:
    """Implement `_compute_class_mean`, which PILOT's DUCT calls but does not define."""
    means = list(getattr(learner, "_class_means", []))
    for label in range(learner._known_classes, learner._total_classes):
        loader = DataLoader(data_manager.get_dataset([label], "train", "test"), 64)
        means.append(learner._extract_vectors(loader)[0].mean(0))
    learner._class_means = np.array(means, dtype=float)
    learner._eval_nme = lambda loader, _: learner._eval_cnn(loader)  # DUCT has no exemplars
