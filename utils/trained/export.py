"""Writes a trained model as a file that runs without this toolbox."""

import io
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from utils.engine.learner import BaseLearner
from utils.engine.loader import Batch
from utils.system.errors import UserError
from utils.system.files import write_atomically

METADATA_KEY = "iprompt.json"
MAX_ONNX_BYTES = 2_140_000_000
"""A protocol buffer is limited to 2 GiB."""


class StandaloneModel(nn.Module):
    """Maps RGB pixels in [0, 1] to the probabilities of the learned classes."""

    mean: Tensor
    std: Tensor

    def __init__(self, learner: BaseLearner) -> None:
        super().__init__()
        self.network = learner.get_network()
        self.compute_probabilities = learner.compute_probabilities
        transform = learner.get_context().loader_factory.transform
        self.register_buffer("mean", torch.tensor(transform.mean)[:, None, None])
        self.register_buffer("std", torch.tensor(transform.std)[:, None, None])

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_probabilities(
            Batch((images - self.mean) / self.std, labels=torch.empty(0))
        )


@torch.no_grad()
def create_exported_program(learner: BaseLearner) -> torch.export.ExportedProgram:
    """Trace `learner` with `torch.export`, with a dynamic batch size."""
    model = StandaloneModel(learner).requires_grad_(False).eval()
    image_size = learner.get_network().backbone.img_size
    dynamic_shapes = ({0: torch.export.Dim("batch", min=1, max=65535)},)
    example = torch.zeros(2, 3, image_size, image_size)
    return torch.export.export(model, (example,), dynamic_shapes=dynamic_shapes, strict=False)


def export_model(learner: BaseLearner, class_names: Sequence[str], file: Path) -> None:
    """Write ONNX or a `torch.export` program, by suffix. `learner` must be fp32, on the CPU."""
    transform = learner.get_context().loader_factory.transform
    metadata = json.dumps(
        {
            "class_names": list(class_names),
            "resize_short_side": transform.short_side,
            "interpolation": transform.interpolation,
            "centre_crop": transform.size,
            "input": "float32 [batch, 3, centre_crop, centre_crop], RGB from 0 to 1",
            "output": "float32 [batch, classes], probabilities",
        }
    )
    serialize = _serialize_onnx if file.suffix.lower() == ".onnx" else _serialize_program
    write_atomically(file, serialize(create_exported_program(learner), metadata))


def _serialize_program(program: torch.export.ExportedProgram, metadata: str) -> bytes:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it contains local paths
    program.example_inputs = None  # these would be stored as a pickle
    buffer = io.BytesIO()
    torch.export.save(program, buffer, extra_files={METADATA_KEY: metadata})
    return buffer.getvalue()


def _serialize_onnx(program: torch.export.ExportedProgram, metadata: str) -> bytes:
    size_bytes = sum(tensor.nbytes for tensor in (program.state_dict | program.constants).values())
    if size_bytes >= MAX_ONNX_BYTES:
        raise UserError(
            f"the model has {size_bytes / 1e9:.1f} GB, too much for ONNX; export it as .pt2"
        )
    converted: Any = torch.onnx.export(
        program,
        (),
        input_names=["images"],
        output_names=["probabilities"],
        dynamo=True,
        verbose=False,
    )
    model = converted.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # they contain local paths
    model.metadata_props.add(key=METADATA_KEY, value=metadata)
    return model.SerializeToString()
