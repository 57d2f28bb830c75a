"""What a student takes from a teacher, and the settings that suit a GPU."""

import numpy as np
import pytest
import torch

from bt_export.errors import RecipeError
from bt_export.networks import new_network
from bt_export.recipes.tables import load_recipe
from bt_export.training.batches import Batches
from bt_export.training.distillation import imitation_loss, take_last_layers, with_blends
from tests.export.toys import TINY


def network(*settings):
    torch.manual_seed(0)
    return new_network(load_recipe("edge", [*TINY, *settings]), classes=3, background=2, load_weights=False).eval()


def images(count=2):
    return torch.randint(256, (count, 64, 64), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def test_a_teacher_may_have_another_backbone_that_sees_a_magnified_image():
    student, teacher = network(), network("network.backbone=test_convnext", "network.magnification=1.4")
    seen = []
    teacher.main_backbone().register_forward_pre_hook(lambda _, given: seen.append(given[0].shape[2:]))
    take_last_layers(student, teacher)
    assert torch.equal(student.map.weight, teacher.map.weight)
    assert imitation_loss(student, student(images()), teacher, teacher(images())).shape == (2,)
    assert seen == [(96, 96)]
    with pytest.raises(RecipeError, match="magnification needs"):
        load_recipe("mica", ["network.magnification=2"])


@pytest.mark.parametrize("output", ["map_logits", "core_logits", "brain_logit", "sequence_logits", "cells"])
def test_each_output_is_drawn_to_the_teachers(output):
    student = network()
    with torch.no_grad():
        taught = student(images())
    right = getattr(taught.lesions, output)
    error = torch.randn_like(right)

    def slope(values):
        outputs = taught._replace(lesions=taught.lesions._replace(**{output: values.requires_grad_()}))
        return torch.autograd.grad(imitation_loss(student, outputs, student, taught).sum(), values)[0]

    assert (slope(right + error) * error).sum() > 1e-3
    assert slope(right.clone()).abs().max() < 1e-5


def test_blends_follow_the_images_and_lie_between_their_pairs():
    given = images(8)
    kept, blends = with_blends(given).split(8)
    assert torch.equal(kept, given.float())
    assert ((blends >= torch.minimum(given[:2], given[2:4])) & (blends <= torch.maximum(given[:2], given[2:4]))).all()
    assert not torch.equal(blends, kept[:2])


def test_passes_make_an_epoch_longer_and_change_no_batch(trained):
    data = trained.load_data()
    short, long = (
        Batches(data.training, (), load_recipe("edge", [*TINY, *settings]), data.background, 0)
        for settings in (["schedule.epochs=6"], ["schedule.epochs=2", "schedule.passes=3"])
    )
    assert (long.per_epoch, len(long)) == (3 * short.per_epoch, len(short))
    np.testing.assert_array_equal(long[len(long) - 1].images, short[len(short) - 1].images)
