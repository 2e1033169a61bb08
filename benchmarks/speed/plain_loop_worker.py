"""The baseline of `benchmarks.photos`: a plain timm and torchvision loop on `photos/`."""

import os
from collections.abc import Iterator
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

from benchmarks.ipc import run_job, use_fork_start_method

CROP_FRACTION = 0.875


def train_model(backbone: str, device: str, batch_size: int, epoch_count: int) -> None:
    """Fine-tune `backbone`, classify the test images, and save the weights."""
    model = timm.create_model(backbone, num_classes=2).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    transforms = [T.RandomResizedCrop(_get_img_size(model))]
    for _ in range(epoch_count):
        for images, labels in _load_batches("photos/train", transforms, batch_size, True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
    _print_predictions(model, "photos/test", device, batch_size)
    torch.save(model.state_dict(), "plain.pt")


def predict_images(backbone: str, device: str, batch_size: int) -> None:
    """Load the weights that `train_model` saved, and classify all images."""
    model = timm.create_model(backbone, num_classes=2).to(device)
    model.load_state_dict(torch.load("plain.pt"))
    _print_predictions(model, "photos", device, batch_size)


@torch.inference_mode()
def _print_predictions(model: nn.Module, directory: str, device: str, batch_size: int) -> None:
    model.eval()
    img_size = _get_img_size(model)
    resize = T.Resize(int(img_size / CROP_FRACTION), T.InterpolationMode.BICUBIC)
    for images, _ in _load_batches(directory, [resize, T.CenterCrop(img_size)], batch_size, False):
        print(model(images.to(device)).argmax(1).tolist())


def _get_img_size(model: Any) -> int:
    return model.patch_embed.img_size[0]


def _load_batches(
    directory: str, transforms: list[Any], batch_size: int, shuffle: bool
) -> Iterator[list[Tensor]]:
    """Return an epoch's batches, from as many workers as our loader has threads."""
    dataset = ImageFolder(directory, T.Compose([*transforms, T.ToTensor(), T.Normalize(0.5, 0.5)]))
    return iter(DataLoader(dataset, batch_size, shuffle, num_workers=min(8, os.cpu_count() or 1)))


if __name__ == "__main__":
    use_fork_start_method()
    run_job({"train": train_model, "predict": predict_images})
