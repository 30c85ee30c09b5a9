"""A tiny learner and comparisons of its weights, for the tests of training."""

from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.data.phantoms import make_phantoms
from xprotonet_nb.learner import xprotonet_learner


def create_cohort(output_directory=None):
    """Return about 90 phantoms. Tests that train on the same ones at 64 px share their cached OOD classifier."""
    return make_phantoms(output_directory, patients=30, size=128)


def create_learner(cohort, arch="test_resnet", size=64, bs=32, batch_tfms=None, **options):
    dls = cxr_dataloaders(cohort, size=size, bs=bs, device="cpu", batch_tfms=batch_tfms)
    learn = xprotonet_learner(dls, arch, pretrained=not arch.startswith("test_"), **options)
    return learn.remove_cb(learn.progress)


def train_learner(cohort, max_epochs=2, **options):
    learn = create_learner(cohort, **options)
    learn.fit_xprotonet(max_epochs)
    return learn


def copy_weights(learn):
    return {name: tensor.clone() for name, tensor in learn.model.state_dict().items()}


def find_changes(before, after, depth=2):
    """Return the first `depth` components of the name of each tensor that differs."""
    return {".".join(name.split(".")[:depth]) for name in before if not before[name].equal(after[name])}
