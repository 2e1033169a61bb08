"""The interface between a method's network and the engine."""

from torch import nn

from backbone.vit import ViT


class Network(nn.Module):
    """Holds a ViT as `backbone`, and maps images to a dict with "logits" and "features".

    Any `nn.Module` with this interface works at run time. Subclassing adds static type checks.
    """

    backbone: ViT


class HeadNetwork[Head: nn.Module](Network):
    """A network whose trainable classifier is `fc`."""

    fc: Head
