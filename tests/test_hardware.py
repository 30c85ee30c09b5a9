"""Gradient checkpointing, float16, and steps without host synchronization, as far as a CPU can show them."""

from contextlib import ExitStack
from multiprocessing.process import BaseProcess

import pytest
import torch
from fastai.callback.core import (
    Callback,
    CancelBackwardException,
    CancelBatchException,
    CancelFitException,
    CancelStepException,
)
from fastai.optimizer import ranger
from torch.utils._python_dispatch import TorchDispatchMode
from training_helpers import copy_weights, create_learner, find_changes

from xprotonet_nb.data import loaders
from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.training import hardware


class FirstStep(Callback):
    order = 20

    def after_backward(self):
        self.learn.gradient = torch.cat([p.grad.flatten() for p in self.model.parameters() if p.grad is not None])

    def after_step(self):
        raise CancelFitException


def train_one_step(cohort, arch, recipe=None):
    learn = create_learner(cohort, arch, bs=4, recipe=recipe)
    learn.fit(1, cbs=FirstStep())
    return learn


def measure_saved_bytes(learn):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        learn.model.train().features(torch.rand(5, 1, 64, 64))
    return sum(tensor.nbytes for tensor in saved if tensor.ndim == 4 and len(tensor) == 5)


@pytest.mark.parametrize("arch", ["resnet18", "densenet121"])
def test_gradient_checkpointing_saves_memory_and_changes_nothing(cohort, monkeypatch, arch):
    monkeypatch.setenv("XPROTONET_FLOAT32", "1")
    plain = train_one_step(cohort, arch, "paper")
    monkeypatch.setattr(hardware, "_get_max_pixel_count", lambda device: 0)
    checkpointed = train_one_step(cohort, arch, "paper")
    assert (checkpointed.gradient - plain.gradient).norm() < 0.01 * plain.gradient.norm()
    for (name, actual), expected in zip(checkpointed.model.named_buffers(), plain.model.buffers(), strict=True):
        assert "running" not in name or torch.allclose(actual, expected, atol=1e-4), name
    assert measure_saved_bytes(checkpointed) < 0.7 * measure_saved_bytes(plain)


def test_float16_scales_the_loss_and_skips_a_step_that_overflows(cohort, monkeypatch):
    monkeypatch.setenv("XPROTONET_FLOAT32", "1")
    plain = train_one_step(cohort, "resnet18")
    monkeypatch.setattr(hardware, "get_encoder_dtype", lambda device: torch.float16)
    for scale, is_finite in ((2.0**8, True), (2.0**40, False)):
        learn = create_learner(cohort, "resnet18", bs=4)
        before, learn.loss_scaler._scaler = learn.model.head.prototypes.clone(), torch.amp.GradScaler("cpu", scale)
        learn.fit(1, cbs=FirstStep())
        assert torch.equal(before, learn.model.head.prototypes) != is_finite
        assert bool((learn.gradient - plain.gradient).norm() < 0.2 * plain.gradient.norm()) == is_finite


@pytest.mark.parametrize(
    ("event", "exception"),
    [
        ("before_step", CancelStepException),
        ("before_step", CancelBatchException),
        ("before_backward", CancelBackwardException),
    ],
)
def test_float16_training_continues_after_a_cancelled_step(cohort, monkeypatch, event, exception):
    def cancel_first_step(callback):
        if callback.iter == 0:
            raise exception

    monkeypatch.setattr(hardware, "get_encoder_dtype", lambda device: torch.float16)
    learn = create_learner(cohort, frozen=True)
    initial = copy_weights(learn)
    learn.fit(1, cbs=Callback(**{event: cancel_first_step}))
    assert "head.prototypes" in find_changes(initial, copy_weights(learn))


@pytest.mark.parametrize("options", [{}, {"opt_func": ranger}])
def test_to_fp16_trains_where_the_default_is_float16_too(cohort, monkeypatch, options):
    monkeypatch.setattr(hardware, "get_encoder_dtype", lambda device: torch.float16)
    learn = create_learner(cohort, frozen=True, **options).to_fp16()
    initial = copy_weights(learn)
    learn.fit(1)
    assert "head.prototypes" in find_changes(initial, copy_weights(learn))
    assert not hasattr(learn, "mixed_precision")

    learn.to_fp32().fit(1)
    assert learn.dls.train_ds.features.precision == torch.float32 and not hasattr(learn, "loss_scaler")


@pytest.mark.parametrize(("recipe", "prior"), [(None, False), ("paper", True)])
def test_step_has_no_host_synchronization(cohort, recipe, prior):
    class ReadRecorder(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.__name__.startswith(("_local_scalar", "nonzero", "masked_select", "equal", "unique")):
                reads.append(func.__name__)
            return func(*args, **kwargs or {})

    class StepSelector(Callback):
        """Records the second step of each epoch, and the loading of the third batch."""

        order, run_valid = -100, False

        def before_batch(self):
            if self.iter == 1:
                stack.enter_context(ReadRecorder())
            else:
                stack.close()

    def read_loss(callback):
        if callback.epoch == 1:  # Shows that a read is detected
            callback.loss.item()

    reads, learn = [], create_learner(cohort, bs=16, recipe=recipe, prior=prior)
    with ExitStack() as stack:
        learn.fit_xprotonet(2, cbs=[StepSelector(), Callback(after_batch=read_loss)])
    assert len(reads) == 1


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_workers_fetch_the_same_batches(cohort):
    batches = cxr_dataloaders(cohort, size=64, bs=8, device="cpu").valid
    for actual, expected in zip(batches.new(num_workers=2), batches, strict=True):
        assert all(map(torch.equal, actual, expected))


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_loaders_for_a_gpu_start_no_process(cohort, monkeypatch):
    """Where processes are spawned, a worker would hang a script that has no `__main__` guard."""
    monkeypatch.setattr(loaders, "select_local_device", torch.device)
    monkeypatch.setattr(BaseProcess, "start", lambda process: pytest.fail("A worker process was started"))
    dls = cxr_dataloaders(cohort, size=64, bs=8, device="cuda").to("cpu")
    assert sum(len(images) for images, *_ in dls.valid) == len(dls.valid_ds)
    assert len(list(dls.train)) == len(dls.train)
