"""Simulated coverage of the 95% intervals, and the false positive rate of the p-values."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr
from sklearn import metrics
from sklearn.calibration import calibration_curve

from xprotonet_nb.evaluation.bootstrap import (
    add_seed_variance,
    average_estimates,
    estimate_calibration_error,
    estimate_fraction,
    estimate_mean,
    estimate_ranking_metrics,
    resample_patients,
)
from xprotonet_nb.evaluation.paired import _compute_p_value

STUDY_COUNT = 250


def simulate_study(rng, patient_count, rate):
    """Draw one to four images of each patient, with correlated targets and scores from two equally good models."""
    patients = np.repeat(np.arange(patient_count), rng.integers(1, 5, patient_count))

    def draw_correlated_noise():
        return 0.8 * rng.normal(size=patient_count)[patients] + 0.6 * rng.normal(size=len(patients))

    targets = (rng.random(patient_count)[patients] < rate) & (rng.random(len(patients)) < 0.8)
    signal = 1.3 * targets + 0.7 * draw_correlated_noise()
    log_odds = np.log(0.8 * rate / (1 - 0.8 * rate))
    first, second = (
        expit(1.3 * (signal + np.sqrt(0.51) * draw_correlated_noise() - 0.65) + log_odds) for _ in range(2)
    )
    return patients, targets.astype(float), first, second


def compute_population_metrics(rate):
    _, targets, scores, _ = simulate_study(np.random.default_rng(1), 150_000, rate)
    (npv, ppv), (specificity, sensitivity), *_ = metrics.precision_recall_fscore_support(targets, scores >= rate)
    fractions, means = calibration_curve(targets, scores**0.7, n_bins=10, strategy="quantile")
    return {
        "auc": metrics.roc_auc_score(targets, scores),
        "average_precision": metrics.average_precision_score(targets, scores),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "ppv": ppv,
        "npv": npv,
        "calibration_error": np.abs(fractions - means).mean(),
        "no_calibration_error": 0,
        "difference": 0,
    }


def measure_coverage(patient_count, rate):
    """Return the fraction of studies whose interval holds each true value, and whose p-value is over 0.05."""
    rng, expected, rows = np.random.default_rng(0), compute_population_metrics(rate), []
    for seed in range(STUDY_COUNT):
        patients, targets, scores, other_scores = simulate_study(rng, patient_count, rate)
        weights, predicted = resample_patients(patients, 400, seed), scores >= rate
        estimates = estimate_ranking_metrics(scores, targets, patients, weights)
        masks = {"sensitivity": targets == 1, "specificity": targets == 0, "ppv": predicted, "npv": ~predicted}
        for name, mask in masks.items():
            estimates[name] = estimate_fraction((predicted == targets).astype(float), patients, weights, mask)
        estimates["calibration_error"] = estimate_calibration_error(scores**0.7, targets, patients, weights)
        estimates["no_calibration_error"] = estimate_calibration_error(scores, targets, patients, weights)
        other_auc = estimate_ranking_metrics(other_scores, targets, patients, weights)["auc"]
        estimates["difference"] = other_auc - estimates["auc"]
        is_covered = {
            name: estimate.low <= expected[name] <= estimate.high
            for name, estimate in estimates.items()
            if not np.isnan(estimate.value)
        }
        rows.append(is_covered | {"p": not _compute_p_value(estimates["difference"]) < 0.05})
    return pd.DataFrame(rows).astype(float).mean()


@pytest.mark.parametrize(
    ("rate", "max_coverage"), [(0.3, 0.99), (0.025, 1)], ids=["70 positive patients", "6 positive patients"]
)
def test_intervals_cover_about_95_percent(rate, max_coverage):
    coverage = measure_coverage(250, rate)
    assert coverage.min() >= 0.91, coverage
    assert coverage.drop("no_calibration_error").max() <= max_coverage, coverage


def test_mean_auc_interval_covers_with_rare_labels():
    rng, patients, is_covered = np.random.default_rng(0), np.arange(300), []
    rates, shifts = np.array([0.3, 0.1, 0.05, 0.02, 0.007, 0.007]), np.array([1.4, 0.5, 1.7, 1, 1.5, 2.5])
    for seed in range(STUDY_COUNT):
        targets, weights = rng.random((300, 6)) < rates, resample_patients(patients, 200, seed)
        scores = targets * shifts + rng.normal(size=targets.shape)
        columns = zip(scores.T, targets.T, strict=True)
        mean = average_estimates(estimate_ranking_metrics(*column, patients, weights)["auc"] for column in columns)
        is_covered.append(mean.low <= ndtr(shifts / np.sqrt(2))[targets.any(0)].mean() <= mean.high)
    assert 0.91 <= np.mean(is_covered) <= 0.995


@pytest.mark.parametrize("seed_deviation", [0.02, 0.3], ids=["patients dominate", "seeds dominate"])
def test_difference_interval_covers_with_three_seeds(seed_deviation):
    rng, patients, rows = np.random.default_rng(1), np.arange(100), []
    weights = resample_patients(patients, 200)
    for _ in range(STUDY_COUNT):
        values = (
            rng.normal(size=(2, 1, 100)) + rng.normal(0, 0.5, (2, 3, 100)) + rng.normal(0, seed_deviation, (2, 3, 1))
        )
        over_patients = estimate_mean(values[0].mean(0) - values[1].mean(0), patients, weights)
        over_seeds = add_seed_variance(over_patients, *values.mean(2))
        is_covered = [estimate.low <= 0 <= estimate.high for estimate in (over_patients, over_seeds)]
        rows.append([*is_covered, _compute_p_value(over_seeds) >= 0.05])
    without_seeds, *with_seeds = np.mean(rows, 0)
    assert 0.91 <= min(with_seeds) <= max(with_seeds) <= 0.99
    assert (without_seeds < 0.8) == (seed_deviation > 0.1)
