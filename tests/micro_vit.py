"""Registers `micro_vit` with timm, which keeps a stored run of every learner small."""

import timm
from timm.models import vision_transformer

NAME = "micro_vit"


def micro_vit(pretrained=False, img_size=16, num_classes=0, **_):
    model = vision_transformer.VisionTransformer(
        img_size, 4, num_classes=num_classes, embed_dim=8, depth=6, num_heads=2, mlp_ratio=1
    )
    model.pretrained_cfg = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
    return model


# `backbone_type` accepts only the architectures of timm's `vision_transformer` module.
micro_vit.__module__ = vision_transformer.__name__
timm.models.register_model(micro_vit)
