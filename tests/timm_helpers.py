"""Small timm models and backbone settings, so that no test downloads weights."""

import timm
import torch

from backbone.timm_models import resolve_timm_name
from utils.engine.settings import LearnerSettings


def create_settings(backbone_type, **overrides):
    """Return the settings of a learner that runs `backbone_type` in fp32 on the CPU."""
    defaults = {"model_name": "simplecil", "device": "cpu", "precision": "fp32"}
    return LearnerSettings.parse(defaults | {"backbone_type": backbone_type} | overrides)


def create_timm_vit(name="test_vit", **options):
    """Return a seeded timm model with noise on all weights, as LayerScale starts near zero."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0, **{"img_size": 48} | options).eval()
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def shrink_timm_models(monkeypatch):
    """Patch timm to build 2 narrow blocks, with seeded random weights instead of a download."""
    create_model = timm.create_model

    def create_small_model(name, pretrained=False, **options):
        model = create_model(name, **options, depth=2, embed_dim=48, num_heads=2).eval()
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters() if pretrained else ():
            parameter.data.normal_(float(parameter.ndim == 1) / 2, 0.2, generator=generator)
        return model

    monkeypatch.setattr(timm, "create_model", create_small_model)


@torch.no_grad()
def assert_features_match_timm(vit, name, img_size):
    """Assert that `vit` computes the features of timm's `name`. Requires `shrink_timm_models`."""
    timm_name = resolve_timm_name(name)
    model = timm.create_model(timm_name, pretrained=True, num_classes=0, img_size=img_size)
    images = torch.randn(2, 3, img_size, img_size, generator=torch.Generator().manual_seed(0))
    expected = model(images)
    assert (expected[0] - expected[1]).abs().max() > 0.01
    torch.testing.assert_close(vit(images), expected, atol=1e-4, rtol=0)
