"""fastai's callbacks, optimizers and methods work with the learner, or are refused in one line."""

import shutil
from functools import partial

import matplotlib.pyplot as plt
import pandas as pd
import pytest
import torch
from fastai.callback.channelslast import ChannelsLast
from fastai.callback.core import Callback, FetchPredsCallback
from fastai.callback.data import CollectDataCallback
from fastai.callback.fp16 import MixedPrecision
from fastai.callback.hook import ActivationStats, Hook, hook_output
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.preds import MCDropoutCallback
from fastai.callback.progress import CSVLogger, ShowGraphCallback
from fastai.callback.tensorboard import TensorBoardCallback
from fastai.callback.tracker import EarlyStoppingCallback, ReduceLROnPlateau, SaveModelCallback, TerminateOnNaNCallback
from fastai.callback.training import BnFreeze, GradientAccumulation, GradientClip, ShortEpochCallback
from fastai.interpret import ClassificationInterpretation
from fastai.learner import SkipToEpoch
from fastai.optimizer import SGD, Adam, Lamb, Larc, OptimWrapper, QHAdam, RAdam, RMSProp, ranger
from fastai.vision.augment import aug_transforms
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from training_helpers import copy_weights, create_learner, find_changes, train_learner

from xprotonet_nb.inference import load_model
from xprotonet_nb.model.network import FeatureBatch
from xprotonet_nb.training.losses import LossTerm
from xprotonet_nb.training.recipes import get_recipe
from xprotonet_nb.utils import InputError

FINAL_PHASES = ["push", "last layer", "prune"]


@pytest.fixture(scope="module")
def trained(cohort):
    return train_learner(cohort, bs=8, frozen=True)


def find_encoder_changes(learn, train):
    initial = copy_weights(learn)
    train()
    return {name for name in find_changes(initial, copy_weights(learn), 3) if name.startswith("backbone")}


@pytest.mark.parametrize("frozen", [False, True])
def test_loggers_get_the_loss_terms_and_the_final_auc(cohort, tmp_path, monkeypatch, frozen):
    monkeypatch.setenv("XPROTONET_FLOAT32", "1")
    term = LossTerm("area", 0.1, lambda output, targets, context: output.maps.mean())
    learn = create_learner(cohort, bs=16, frozen=frozen, path=tmp_path, loss_terms=term)
    learn.fit_xprotonet(2, cbs=[TensorBoardCallback(tmp_path, n_preds=2), CSVLogger()])
    events, log, history = (
        EventAccumulator(str(tmp_path)).Reload(),
        pd.read_csv(tmp_path / "history.csv"),
        learn.history,
    )
    assert events.Tags()["graph"] and events.Tags()["images"]
    assert len(events.Scalars("train_loss")) >= 2 * len(learn.dls.train)
    for name in ("class", "cluster", "box", "area", "auc"):
        assert [event.value for event in events.Scalars(name)] == pytest.approx(log[name].tolist())
        assert log[name][:2].tolist() == pytest.approx(history[name][:2].tolist())
    assert log.auc[2] == pytest.approx(learn.validate()[1]) != history.auc[1]
    # So short a run's scores differ by about 1e-6, and rounding reorders some of them.
    assert log.auc[2] == pytest.approx(history.auc.iloc[-1], abs=0.1) and len(history) == 5


@pytest.mark.parametrize("frozen", [False, True])
def test_batch_tfms_change_only_the_training_images(cohort, frozen):
    def record_inputs(batch_tfms):
        inputs = {}
        learn = create_learner(cohort, bs=16, batch_tfms=batch_tfms, frozen=frozen)
        learn.fit(1, cbs=Callback(before_batch=lambda callback: inputs.update({callback.training: callback.x})))
        return inputs

    unchanged, changed = record_inputs(lambda x: x), record_inputs(aug_transforms(do_flip=False))
    assert torch.equal(unchanged[False], changed[False]) and not torch.equal(unchanged[True], changed[True])
    assert type(changed[True]) is torch.Tensor and changed[True].shape == (16, 1, 64, 64)


def test_hooks_on_the_encoder_fire_and_give_grad_cam(cohort):
    learn = create_learner(cohort, "resnet18")
    images, backbone = learn.dls.valid.one_batch()[0], learn.model.eval().backbone
    for layer in (backbone, backbone.model.layer3):
        with hook_output(layer) as activations, Hook(layer, lambda _, __, out: out[0], is_forward=False) as gradients:
            learn.model(images).logits[:, 0].sum().backward()
        assert activations.stored.shape == gradients.stored.shape and (activations.stored * gradients.stored).any()
    with hook_output(backbone.model.layer1) as frozen:
        learn.get_preds()
    assert frozen.stored.shape[1:] == (64, 16, 16)


@pytest.mark.parametrize("recipe", [None, get_recipe("paper", warmup_epochs=1)], ids=["finetune", "paper"])
def test_schedule_keeps_frozen_layers_frozen(cohort, recipe):
    learn = create_learner(cohort, recipe=recipe)
    learn.freeze()
    assert not find_encoder_changes(learn, lambda: learn.fit_xprotonet(2))
    assert learn.config.frozen and not any(parameter.requires_grad for parameter in learn.model.backbone.parameters())

    learn.unfreeze()
    learn.model.backbone.model.layer2.requires_grad_(False)
    changes = find_encoder_changes(learn, lambda: learn.fit_xprotonet(2))
    assert "backbone.model.layer3" in changes and "backbone.model.layer2" not in changes and not learn.config.frozen


def test_fine_tune_switches_from_cached_features_to_images(cohort):
    learn, input_types = create_learner(cohort, "test_vit", frozen=True), []
    spy = Callback(before_batch=lambda callback: input_types.append(type(callback.x)))
    assert find_encoder_changes(learn, lambda: learn.fine_tune(1, cbs=spy))
    assert (input_types[0], input_types[-1]) == (FeatureBatch, torch.Tensor) and learn.has_custom_schedule


@pytest.mark.parametrize("mixer", [MixUp, CutMix])
def test_every_mixed_target_counts_in_the_loss(cohort, mixer):
    def record_gradient(callback):
        if callback.training:
            (gradient,) = torch.autograd.grad(callback.loss_func(callback.pred, callback.y), callback.pred)
            mixed_gradients.extend(gradient[(callback.y > 0) & (callback.y < 1)].tolist())

    torch.manual_seed(0)
    learn, mixed_gradients = create_learner(cohort, bs=16), []
    learn.fit_xprotonet(1, cbs=[mixer(), Callback(after_loss=record_gradient)])
    assert len(mixed_gradients) > 10 and all(mixed_gradients) and mixer.__name__ in learn.config.callbacks


@pytest.mark.parametrize("best_epoch", [0, 2])
def test_save_model_callback_chooses_the_epoch_that_is_pushed_and_pruned(cohort, tmp_path, best_epoch):
    def record_layer(callback):
        layers.append(callback.model.head.context.weight.detach().clone())

    learn, layers = create_learner(cohort, frozen=True, path=tmp_path, recipe=get_recipe("default", per_label=10)), []
    saver = SaveModelCallback(comp=lambda value, best: learn.epoch == best_epoch)
    learn.fit_xprotonet(3, cbs=[saver, Callback(after_validate=record_layer)])
    head = learn.model.head
    assert head.context.weight.equal(layers[best_epoch]) and learn.history.phase.tolist()[-3:] == FINAL_PHASES
    assert (head.weights[head.active] > 0).all() and head.active.sum() < (learn.state.push.indices >= 0).sum()


def test_loading_unpruned_weights_prunes_again_before_saving(cohort, tmp_path):
    learn = create_learner(cohort, frozen=True, path=tmp_path, recipe=get_recipe("default", per_label=10))
    learn.fit_xprotonet(1, cbs=SaveModelCallback(every_epoch=True))
    prototype_count = learn.model.head.active.sum()
    assert learn.load("model_0", with_opt=False).model.head.active.sum() > prototype_count
    learn.save_xprotonet(tmp_path / "run")
    prototypes = load_model(tmp_path / "run").prototypes
    assert len(prototypes) == prototype_count and (prototypes.weight > 0).all()


def test_reduce_lr_on_plateau_works_in_fit_with_a_fastai_optimizer(cohort):
    learn = create_learner(cohort, frozen=True, opt_func=Adam)
    learn.fit(2, lr=1e-3, cbs=ReduceLROnPlateau(comp=lambda value, best: False))
    assert (learn.recorder.lrs[0], learn.recorder.lrs[-1]) == pytest.approx((1e-3, 1e-4))


TORCH_SGD = partial(OptimWrapper, opt=torch.optim.SGD, momentum=0.9)
TORCH_ADAM = partial(OptimWrapper, opt=torch.optim.Adam)


@pytest.mark.parametrize(
    "opt_func", [Adam, RAdam, QHAdam, Lamb, Larc, RMSProp, partial(SGD, mom=0.9), TORCH_SGD, TORCH_ADAM]
)
def test_optimizer_resumes_from_a_checkpoint_exactly(cohort, tmp_path, opt_func):
    def copy_checkpoint(callback):
        if callback.epoch == 1:
            shutil.copy(tmp_path / "uninterrupted", tmp_path / "first epoch")

    uninterrupted, resumed = (create_learner(cohort, frozen=True, opt_func=opt_func) for _ in range(2))
    uninterrupted.fit_xprotonet(2, Callback(before_train=copy_checkpoint), tmp_path / "uninterrupted")
    resumed.fit_xprotonet(2, checkpoint=tmp_path / "first epoch")
    assert resumed.history.seconds[0] == uninterrupted.history.seconds[0]  # That row comes from the checkpoint
    assert not find_changes(copy_weights(resumed), copy_weights(uninterrupted))


def test_checkpoint_of_another_optimizer_is_refused(cohort, tmp_path):
    checkpoint = tmp_path / "checkpoint.safetensors"
    create_learner(cohort, frozen=True, opt_func=TORCH_SGD).fit_xprotonet(1, checkpoint=checkpoint)
    with pytest.raises(InputError, match="optimizer was SGD, not Adam"):
        create_learner(cohort, frozen=True, opt_func=TORCH_ADAM).fit_xprotonet(1, checkpoint=checkpoint)


def test_ranger_trains_and_is_refused_with_a_checkpoint(cohort, tmp_path):
    learn = create_learner(cohort, frozen=True, opt_func=ranger)
    with pytest.raises(InputError, match="can't store Lookahead"):
        learn.fit_xprotonet(1, checkpoint=tmp_path / "checkpoint.safetensors")
    initial = copy_weights(learn)
    learn.fit_xprotonet(1)
    assert "head.occurrence" in find_changes(initial, copy_weights(learn)) and learn.config.optimizer == "ranger"


def test_config_records_the_rates_and_weight_decay_that_were_used(cohort):
    learn = create_learner(cohort, frozen=True, wd=0.2)
    learn.lr = slice(0.001, 0.1)
    learn.fit_xprotonet(1)
    assert learn.config.rates == pytest.approx((0.001, 0.1)) and learn.config.recipe.weight_decay == 0.2


@pytest.mark.parametrize(
    ("create_callback", "epoch_count"),
    [
        (lambda: [GradientClip(), BnFreeze(), ChannelsLast(), TerminateOnNaNCallback(), MCDropoutCallback()], 2),
        (lambda: [FetchPredsCallback(), CollectDataCallback(), ActivationStats()], 2),
        (lambda: ShortEpochCallback(0.3, short_valid=False), 2),
        (lambda: ShortEpochCallback(0), 2),
        (lambda: EarlyStoppingCallback("cluster", comp=lambda value, best: False), 1),
        (lambda: SkipToEpoch(1), 1),
    ],
)
@pytest.mark.parametrize("frozen", [False, True])
def test_run_with_other_callbacks_ends_pushed_and_pruned(cohort, create_callback, epoch_count, frozen):
    learn = create_learner(cohort, bs=16, frozen=frozen)
    learn.fit_xprotonet(2, cbs=create_callback())
    history = learn.history
    assert history.phase.tolist() == ["joint"] * epoch_count + FINAL_PHASES
    assert history.auc.dropna().between(0, 1).all() and history["class"].count() == epoch_count


@pytest.mark.parametrize(
    ("callback", "options", "message"),
    [
        (GradientAccumulation, {}, "would change the objective"),
        (MixedPrecision, {}, "Call learn.to_fp16"),
        (MixUp, {"frozen": True}, "needs images"),
        (CutMix, {"prior": True}, "can't mix the prior"),
        (ReduceLROnPlateau, {"opt_func": Adam}, "has no effect"),
        (ShowGraphCallback, {}, "plot_history"),
    ],
)
def test_unsupported_callback_is_refused_before_training(cohort, callback, options, message):
    learn = create_learner(cohort, **options)
    initial = copy_weights(learn)
    with pytest.raises(InputError, match=f"^{callback.__name__} .*{message}[^\n]*$"):
        learn.fit_xprotonet(1, cbs=callback())
    assert not find_changes(initial, copy_weights(learn))


def test_reduce_lr_on_plateau_is_refused_with_a_torch_optimizer(cohort):
    with pytest.raises(InputError, match="has no effect"):
        create_learner(cohort).fit(1, cbs=ReduceLROnPlateau())


def test_predict_matches_get_preds(trained):
    path = trained.dls.cohort.images.path[trained.dls.valid_ds.indices[0]]
    labels, mask, scores = trained.predict(path)
    torch.testing.assert_close(scores, trained.get_preds()[0][0], atol=0.02, rtol=0, equal_nan=True)
    assert mask.equal(scores > 0.5)
    assert labels == [label for label, score in zip(trained.dls.vocab, scores, strict=True) if score > 0.5]


def test_tta_averages_augmented_images_in_order(trained):
    _, scores, targets = trained.get_preds(with_input=True)
    averages, tta_targets = trained.tta(n=2)
    assert tta_targets.equal(targets) and 0 < (averages - scores).nan_to_num().abs().max() < 0.3
    torch.testing.assert_close(trained.tta(n=1, beta=1)[0], scores, equal_nan=True)
    unlabeled = trained.dls.test_dl(trained.dls.cohort.images.path[:3].tolist())
    assert trained.tta(dl=unlabeled, n=1)[0].shape == (3, 4)


def test_export_is_refused(trained):
    with pytest.raises(InputError, match="Call save_xprotonet"):
        trained.export()


def test_classification_interpretation_works(trained):
    interpretation = ClassificationInterpretation.from_learner(trained)
    scores, targets = trained.get_preds()
    expected = [[((targets == target) & mask).sum() for mask in (scores <= 0.5, scores > 0.5)] for target in (0, 1)]
    assert interpretation.confusion_matrix().tolist() == expected
    losses, positions, indices = interpretation.top_losses(2, items=True)
    assert losses[0] >= losses[1] > 0 and list(indices) == trained.dls.valid_ds.indices[positions].tolist()
    images, _, top_targets, *_ = interpretation[positions]
    assert images.shape == (2, 1, 64, 64) and top_targets.equal(targets[positions])
    for plot in (partial(interpretation.plot_top_losses, 2), partial(interpretation.show_results, [0, 1])):
        plot()
        assert sum(bool(ax.images) for ax in plt.gcf().axes) == 2
        plt.close("all")


def test_classification_report_works_if_every_label_has_a_score(cohort, capsys):
    ClassificationInterpretation.from_learner(create_learner(cohort, head="blackbox")).print_classification_report()
    assert "positive" in capsys.readouterr().out
