"""What each phase may change, seeds, baselines, custom heads, the prior condition and errors, on a tiny backbone."""

import random
from dataclasses import replace

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback, CancelFitException
from fastai.callback.tracker import EarlyStoppingCallback
from PIL import Image
from training_helpers import copy_weights, create_learner, find_changes, train_learner

from xprotonet_nb.audit import audit_model
from xprotonet_nb.data.images import read_squares
from xprotonet_nb.data.loaders import cxr_dataloaders
from xprotonet_nb.inference import load_model
from xprotonet_nb.model.architecture import HEADS
from xprotonet_nb.model.encoder import Encoder
from xprotonet_nb.model.heads import Head, OccurrenceHead, Output
from xprotonet_nb.training.losses import LossTerm
from xprotonet_nb.training.recipes import Recipe, get_recipe
from xprotonet_nb.utils import InputError, redirect_log


@pytest.fixture(scope="module")
def split(cohort):
    return cxr_dataloaders(cohort, size=64).cohort


@pytest.fixture(scope="module")
def baseline(split):
    """A learner with the helpers' defaults. Tests must not change it."""
    return train_learner(split)


@pytest.fixture(scope="module")
def baseline_model(baseline, tmp_path_factory):
    baseline.save_xprotonet(run_directory := tmp_path_factory.mktemp("baseline"))
    return load_model(run_directory)


def test_each_phase_changes_only_its_layers(cohort):
    learn, snapshots = create_learner(cohort, recipe="paper"), []
    initial = copy_weights(learn)
    learn.fit_xprotonet(2, cbs=Callback(after_validate=lambda callback: snapshots.append(copy_weights(callback.learn))))
    modules = {"head.features", "head.occurrence", "head.prototypes"}
    assert find_changes(initial, snapshots[0]) == modules
    assert find_changes(snapshots[0], snapshots[1]) == modules | {"backbone.model"}
    assert find_changes(snapshots[1], copy_weights(learn)) - {"head.active"} == {"head.prototypes", "head.weights"}


def test_schedule_repeats_until_convergence_and_keeps_best_pushed_model(cohort):
    class PushRecorder(Callback):
        order = 60

        def after_epoch(self):
            if (row := self.state.history[-1])["phase"] == "last layer":
                pushed.append((row["auc"], copy_weights(self.learn)))

    pushed = []
    learn = train_learner(cohort, None, recipe=Recipe(warmup_epochs=1, patience=1, min_gain=0.05), cbs=PushRecorder())
    assert len(pushed) >= 2 and learn.history.phase.iloc[-1] == "prune"
    best, worst = (select(pushed, key=lambda pair: pair[0])[1] for select in (max, min))
    assert find_changes(best, copy_weights(learn)) <= {"head.weights", "head.active"}
    assert "backbone.model" in find_changes(worst, copy_weights(learn))


def test_finetune_recipe_keeps_pretrained_early_stages_and_runs_one_cycle(cohort):
    learn, rates = create_learner(cohort, "resnet18", bs=8), []
    initial = copy_weights(learn)
    learn.fit_xprotonet(3, cbs=Callback(after_step=lambda callback: rates.append(callback.opt.hypers[0]["lr"])))
    stages = {name for name in find_changes(initial, copy_weights(learn), 3) if "backbone" in name}
    assert stages == {"backbone.model.layer3"}
    assert learn.history.phase.tolist() == ["joint"] * 3 + ["push", "last layer", "prune"]
    assert np.argmax(rates) == pytest.approx(len(rates) / 5, abs=1) and rates[-1] < max(rates) / 100
    assert learn.history.auc_before.dropna().tolist() == [learn.history.auc[2]]


def test_calibration_comes_from_the_validation_patients(phantoms, monkeypatch, tmp_path):
    def train_with_flipped_targets(split_name):
        flipped = split.targets.mask(split.images.split == split_name, 1 - split.targets, axis=0)
        return train_learner(replace(split, targets=flipped), 1)

    monkeypatch.setenv("XPROTONET_FLOAT32", "1")
    split = cxr_dataloaders(phantoms, size=64).cohort  # With fewer images, the training prevalence would dominate
    train_learner(split, 1).save_xprotonet(tmp_path)
    model = load_model(tmp_path)
    test, valid = (train_with_flipped_targets(name).saved.calibration for name in ("test", "valid"))
    assert model.calibration.table.equals(test.table) and (valid.threshold > model.calibration.threshold).all()
    table = model.evaluate(split, "valid").table.dropna(subset="mean_score")  # So short a run may prune a whole label
    assert len(table)
    np.testing.assert_allclose(table.mean_score, model.calibration.table.prevalence[table.index], atol=2e-3)
    np.testing.assert_allclose(table.mean_score, table.prevalence, atol=0.06)


def test_one_seed_gives_one_model_whatever_else_draws_numbers(cohort, baseline):
    noise = Callback(after_batch=lambda callback: (random.random(), torch.rand(1), np.random.rand()))
    same_seed, other_seed = train_learner(cohort, cbs=noise), train_learner(cohort, seed=1)
    assert not find_changes(copy_weights(baseline), copy_weights(same_seed))
    assert "backbone.model" in find_changes(copy_weights(baseline), copy_weights(other_seed))
    assert baseline.dls.cohort.images.split.equals(other_seed.dls.cohort.images.split)


def test_fastai_methods_work(cohort):
    learn = create_learner(cohort)
    initial = copy_weights(learn)
    learn.fit_one_cycle(1)
    head = {"head.context", "head.features", "head.background_vector", "head.occurrence", "head.prototypes"}
    assert find_changes(initial, copy_weights(learn)) == {"backbone.model"} | head
    assert learn.history.phase.tolist() == ["joint"]
    scores, targets, losses = learn.get_preds(with_loss=True)
    paths = learn.dls.cohort.images.path[learn.dls.valid_ds.indices].tolist()
    assert torch.equal(learn.get_preds(dl=learn.dls.test_dl(paths))[0], scores)
    assert len(losses) == len(targets) == len(paths)
    assert "Total params" in learn.summary()


def test_run_that_a_callback_stops_still_ends_pushed(cohort):
    learn = create_learner(cohort, recipe="paper")
    learn.fit_xprotonet(cbs=EarlyStoppingCallback("auc", min_delta=1, patience=1))
    assert learn.history.phase.tolist() == ["warm-up", "warm-up", "push", "last layer", "prune"]
    assert all(parameter.requires_grad for parameter in learn.model.backbone.parameters())


@pytest.mark.parametrize(
    ("head", "recipe"),
    [
        *((head, None) for head in HEADS if head != "patch5"),
        pytest.param("patch5", get_recipe("paper", cut=-2), id="patch5-paper"),  # The feature map must hold a patch
        ("blackbox", "paper"),
    ],
)
def test_every_head_saves_loads_and_explains(cohort, tmp_path, head, recipe):
    learn = train_learner(cohort, 1, head=head, recipe=recipe)
    learn.save_xprotonet(tmp_path)
    model, cohort = load_model(tmp_path, "cpu"), learn.dls.cohort
    scores = model.predict(cohort.images.path[learn.dls.valid_ds.indices].tolist(), raw=True, score_all=True)
    learn.model.backbone.precision = torch.float32
    np.testing.assert_allclose(scores, learn.get_preds()[0], atol=1e-4)
    assert model.prototypes.empty == (head == "blackbox")
    assert (model.prototypes.weight > 0).all()

    paths = dict(zip(cohort.images.image, cohort.images.path, strict=True))
    for row in model.prototypes.itertuples():
        explanation = model.explain(paths[row.source_image])
        assert explanation.contributions.set_index("prototype").similarity[row.prototype] == pytest.approx(1, abs=1e-3)
        assert explanation.terms(row.label).contribution.sum() == pytest.approx(explanation.logits[row.label], abs=1e-5)
        assert row.source_patient in model.record["split"]["train"]
    explanation = model.explain(cohort.images.path[0])
    assert explanation.heatmap("Mass").shape == (128, 128) and explanation.plot().axes
    assert model.write_reports(cohort.images.path[0], tmp_path / "report")[0].stat().st_size > 1000
    assert 0 <= model.evaluate(cohort, "valid").mean_auc <= 1
    audit = audit_model(model, cohort)
    audit.write_page(tmp_path / "audit.html")
    assert len(audit.prototypes) == len(model.prototypes) and (audit.prototypes.own > 0.99).all()


@pytest.mark.parametrize(("head", "recipe"), [("blackbox", None), ("occurrence", "paper"), ("patch1", None)])
def test_label_without_training_positives_gets_no_score_in_model_or_onnx(split, tmp_path, cli, head, recipe):
    cohort = replace(split, targets=split.targets.assign(Mass=split.targets.Mass * (split.images.split != "train")))
    learn = train_learner(cohort, 1, head=head, recipe=recipe)
    learn.save_xprotonet(tmp_path)
    model, paths = load_model(tmp_path), cohort.images.path[:3].tolist()
    predictions = model.predict(paths)
    assert learn.get_preds()[0][:, 2].isnan().all() and predictions.Mass.isna().all()
    assert not model.explain(paths[0]).heatmap("Mass").any()
    assert np.isnan(model.evaluate(cohort).table.auc["Mass"])

    assert cli("export", tmp_path, "--out", tmp_path / "model.onnx")[0] == 0
    images = np.stack([image.pixels for image in read_squares(paths, 64)])[:, None].astype(np.float32) / 255
    (probabilities,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["probabilities"], {"images": images})
    assert predictions.notna().any(axis=None)
    np.testing.assert_allclose(probabilities, predictions, atol=1e-3)


def test_training_images_are_recognized_under_other_ids(cohort, baseline_model):
    renamed = replace(cohort, images=cohort.images.assign(patient="x" + cohort.patients))
    expected = baseline_model.evaluate(cohort).images.image
    assert baseline_model.evaluate(renamed).images.image.equals(expected)
    assert baseline_model.evaluate(cohort, external=True).images.image.equals(expected)


def test_unknown_labels_are_neither_sources_nor_negatives(split):
    hidden = np.arange(len(split)) % 2 == 0
    masked = train_learner(replace(split, targets=split.targets.mask(np.tile(hidden, (4, 1)).T)))
    zeroed = train_learner(replace(split, targets=split.targets.mul(~hidden, axis=0)))
    assert not hidden[masked.state.push.indices[masked.state.push.indices >= 0]].any()
    assert masked.history.auc.notna().all() and find_changes(copy_weights(masked), copy_weights(zeroed))


def test_prior_uses_training_boxes_only(split, baseline):
    training = split.boxes.image.isin(split.images.image[split.images.split == "train"])
    all_boxes, training_boxes = (
        train_learner(replace(split, boxes=boxes), prior=True) for boxes in (split.boxes, split.boxes[training])
    )
    assert not find_changes(copy_weights(all_boxes), copy_weights(training_boxes))
    assert find_changes(copy_weights(all_boxes), copy_weights(baseline))
    with pytest.raises(InputError, match="needs boxes on training images"):
        create_learner(replace(split, boxes=split.boxes[~training]), prior=True)


def test_audit_compares_a_bound_prototype_inside_its_box(cohort, tmp_path):
    train_learner(cohort, 1, prior=True).save_xprotonet(tmp_path)
    prototypes = audit_model(load_model(tmp_path), cohort).prototypes
    assert len(prototypes) and (prototypes.own > 0.99).all()


def test_boxes_change_the_weights_only_through_the_box_loss(split, baseline):
    without_boxes = copy_weights(train_learner(replace(split, boxes=split.boxes[:0])))
    assert find_changes(without_boxes, copy_weights(baseline))
    assert not find_changes(
        without_boxes, copy_weights(train_learner(split, recipe=get_recipe("finetune", box_weight=0)))
    )


def test_under_the_prior_a_label_without_boxes_gets_an_unchanged_gradient(cohort):
    class FirstGradient(Callback):
        def after_backward(self):
            self.learn.gradient = self.model.head.prototypes.grad.clone()
            raise CancelFitException

    cohort = replace(cohort, boxes=cohort.boxes[cohort.boxes.label == "Nodule"])
    free, bound = (create_learner(cohort, recipe="paper", prior=prior) for prior in (False, True))
    for learn in (free, bound):
        learn.fit(1, cbs=FirstGradient())
    change = (free.gradient - bound.gradient).flatten(1).norm(dim=1) / free.gradient.flatten(1).norm(dim=1)
    assert (change[:3] < 1e-5).all() and change[3] > 0.1


def test_nan_loss_stops_with_its_cause_and_keeps_the_checkpoint(cohort, tmp_path):
    def insert_nan(callback):
        if callback.epoch == 1:
            saved.append(file.read_bytes())
            callback.model.head.prototypes.data.fill_(torch.nan)

    file, saved = tmp_path / "checkpoint.safetensors", []
    with pytest.raises(InputError, match=r"^The loss turned nan in epoch 2 \(class, cluster"):
        create_learner(cohort).fit_xprotonet(3, cbs=Callback(before_train=insert_nan), checkpoint=file)
    assert file.read_bytes() == saved[0]


@pytest.mark.parametrize("on_gpu", [True, False])
def test_out_of_memory_error_names_the_settings(cohort, on_gpu):
    def exhaust_memory(callback):
        if on_gpu:
            raise torch.OutOfMemoryError("CUDA out of memory")
        torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(MemoryError, match=r"batch size of 32\. Lower `bs` or `size`"):
        create_learner(cohort).fit_xprotonet(1, cbs=Callback(after_pred=exhaust_memory))


def test_frozen_encoder_sees_each_image_once(cohort, monkeypatch):
    def record_images(encoder, images):
        encoded.extend(image.numpy().tobytes() for image in images if image.any())  # Batches are padded with zeros
        return forward(encoder, images)

    encoded, forward = [], Encoder.forward
    monkeypatch.setattr(Encoder, "forward", record_images)
    learn = train_learner(cohort, frozen=True, seed=7)  # No other test has cached this encoder's features
    assert len(encoded) == len(set(encoded)) >= len(learn.dls.split_indices)


def test_cached_features_follow_a_changed_encoder(cohort, tmp_path):
    def check_features():
        expected = learn.get_preds(dl=learn.dls.valid.replace_fields(features=None))[0]
        torch.testing.assert_close(learn.get_preds()[0], expected, atol=0.01, rtol=0, equal_nan=True)

    learn = train_learner(cohort, 1, frozen=True, path=tmp_path)
    learn.save("initial")
    learn.model.backbone.model.conv1[0].weight.neg_()
    learn.fit(1)
    check_features()
    learn.load("initial")
    check_features()


class MaxPoolHead(Head):
    """A head written from scratch, with a loss term of its own."""

    def __init__(self, channels, label_count, per_label, shared):
        super().__init__(channels, label_count, 1, shared)
        self.linear = torch.nn.Linear(self.width, label_count)

    def forward(self, feature_map):
        scores = self.linear(self.context(feature_map)).permute(0, 3, 1, 2)
        logits = scores.amax((2, 3))
        empty = logits[..., None][..., :0]
        return Output(logits, empty, scores.sigmoid()[:, :, None], empty[..., None], scores, feature_map)

    def compute_losses(self, output, targets, context):
        return {"logit_norm": 0.01 * output.logits.square().mean()}


class BiasedHead(OccurrenceHead):
    """A prototype head whose logits are not the sum of its contributions."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.bias = torch.nn.Parameter(torch.tensor(2.0))

    def forward(self, feature_map, mask=None):
        output = super().forward(feature_map, mask)
        return output._replace(logits=output.logits + self.bias)


@pytest.mark.parametrize("head", [MaxPoolHead, BiasedHead])
def test_custom_head_trains_saves_loads_and_evaluates(cohort, tmp_path, monkeypatch, head):
    monkeypatch.setenv("XPROTONET_FLOAT32", "1")
    learn = create_learner(cohort, head=head)
    initial = copy_weights(learn)
    learn.fit_xprotonet(2)
    learn.save_xprotonet(tmp_path)
    assert find_changes(initial, copy_weights(learn)) & {"head.linear", "head.bias"}
    assert ("logit_norm" in learn.history) == (head is MaxPoolHead) != ("cluster" in learn.history)
    with pytest.raises(InputError, match=head.__name__):
        load_model(tmp_path)

    model, cohort = load_model(tmp_path, head=head), learn.dls.cohort
    paths = cohort.images.path[learn.dls.valid_ds.indices].tolist()
    np.testing.assert_allclose(model.predict(paths, raw=True, score_all=True), learn.get_preds()[0], atol=1e-4)
    table = model.evaluate(cohort, "valid").table.dropna(subset="mean_score")
    assert len(table) and table.auc.notna().all()
    prevalence = model.calibration.table.prevalence[table.index]
    np.testing.assert_allclose(table.mean_score, prevalence, atol=2e-3)  # Calibrated on this head's logits


def compute_map_area(output, targets, context):
    assert context.boxes.shape[::2] == (len(targets), 5)
    return output.maps.mean()


def test_custom_head_without_a_shared_layer_trains_on_cached_features(cohort):
    class UnsharedHead(MaxPoolHead):
        def __init__(self, channels, label_count, per_label, shared):
            super().__init__(channels, label_count, per_label, 0)

    assert train_learner(cohort, 1, head=UnsharedHead, frozen=True).history.auc.notna().all()


def test_loss_term_is_trained_on_and_recorded(cohort, tmp_path):
    learn = train_learner(cohort, frozen=True, loss_terms=LossTerm("area", 50.0, compute_map_area))
    assert learn.history.map_mean[1] < train_learner(cohort, frozen=True).history.map_mean[1]
    learn.save_xprotonet(tmp_path)
    model = load_model(tmp_path)
    assert model.record["config"]["loss_terms"] == {"area": 50.0}
    assert pd.read_csv(tmp_path / "history.csv").area[0] == pytest.approx(50 * learn.history.map_mean[0], rel=0.2)
    assert "area" in model.evaluate(cohort).methods
    assert "area" in [line.get_label() for line in learn.plot_history().axes[0].lines]


@pytest.mark.parametrize("name", ["cluster", "auc", "images_per_s"])
def test_loss_term_with_a_used_name_is_refused(cohort, name):
    with pytest.raises(InputError, match=f"'{name}' has the name of another"):
        train_learner(cohort, loss_terms=LossTerm(name, 1.0, compute_map_area))


def test_save_refuses_a_network_that_does_not_load_back(cohort, tmp_path):
    learn = train_learner(cohort, 1)
    learn.model.head.register_forward_hook(lambda _, inputs, output: output._replace(logits=output.logits + 1))
    with pytest.raises(InputError, match="doesn't load back"):
        learn.save_xprotonet(tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_saving_a_finished_run_does_not_run_validation_again(cohort, tmp_path):
    learn, batch_sizes = train_learner(cohort, 1, head="blackbox"), []
    learn.model.head.register_forward_hook(lambda _, inputs, output: batch_sizes.append(len(output.logits)))
    learn.save_xprotonet(tmp_path)
    assert batch_sizes == [2]  # Only the comparison with the loaded model


def test_outliers_are_named_before_training_and_never_become_prototypes(split, tmp_path):
    index = np.flatnonzero(split.images.split == "train")[0]
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (128, 128), np.uint8)).save(tmp_path / "noise.png")
    images = split.images.copy()
    images.loc[index, "path"] = str(tmp_path / "noise.png")
    targets = split.targets.assign(Mass=(images.split != "train") * split.targets.Mass)
    targets.loc[index, "Mass"] = 1  # The label's only candidate
    learn, lines = create_learner(replace(split, images=images, targets=targets)), []
    with redirect_log(lines.append):
        learn.fit_xprotonet(1, cbs=Callback(before_train=lambda callback: lines.append("training")))
    assert "out of distribution" in lines[0] and images.image[index] in lines[0] and lines[1] == "training"
    assert index not in learn.state.push.indices and not learn.model.head.active[2].any()
    assert images.image[index] in learn.saved.record["outliers"]


def test_labels_at_chance_level_get_a_caveat(split, capsys):
    learn = train_learner(replace(split, targets=split.targets.assign(Mass=np.arange(len(split)) % 2.0)), 1)
    assert "chance" in learn.saved.calibration.caveats["Mass"]
    assert "Don't rely on the scores for Mass" in capsys.readouterr().out
    assert "chance" not in str(learn.saved.record["shortcomings"])
