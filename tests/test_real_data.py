"""Known answers on real radiographs. CONTRIBUTING.md describes the directory that `XPROTONET_TEST_DATA` names."""

import shutil

import numpy as np
import pytest

from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.data.cohort import CORNERS
from xprotonet_nb.data.duplicates import find_duplicates, group_duplicates
from xprotonet_nb.data.formats import NIH_LABELS
from xprotonet_nb.data.images import read_image
from xprotonet_nb.data.labels import match_labels
from xprotonet_nb.data.nih import read_nih, read_nih_tables
from xprotonet_nb.data.splits import SPLITS, split_cohort
from xprotonet_nb.data.tables import read_data, read_readers
from xprotonet_nb.training.push import check_prior
from xprotonet_nb.utils import InputError


@pytest.fixture(scope="module")
def nih(real_data):
    return read_nih_tables(real_data / "nih-metadata")


@pytest.fixture(scope="module")
def resized_copies(real_data):
    return read_nih(real_data / "nih-512"), read_nih(real_data / "nih-128")


def get_fractions(split):
    return split.value_counts(normalize=True)[list(SPLITS)].tolist()


def test_2020_release_has_its_known_counts(nih):
    assert (len(nih), len(set(nih.patients))) == (112_120, 30_805)
    assert nih.images.split.value_counts().to_dict() == {"train": 86_524, "test": 25_596}
    positive_counts = nih.targets.sum()[["Infiltration", "Effusion", "Pneumonia", "Hernia"]]
    assert positive_counts.tolist() == [19_894, 13_317, 1_431, 227]
    assert nih.extras.sex.value_counts().to_dict() == {"M": 63_340, "F": 48_780}
    assert nih.extras.view.value_counts().to_dict() == {"PA": 67_310, "AP": 44_810}
    assert (nih.targets.sum(axis=1) == 0).sum() == 60_361


def test_kaggle_sample_is_split_in_the_paper_fractions(real_data, tmp_path):
    shutil.copy(real_data / "nih-metadata" / "sample_labels.csv.gz", tmp_path)
    sample = read_nih_tables(tmp_path)
    assert len(sample) == 5_606
    assert get_fractions(split_cohort(sample).images.split) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)


def test_first_release_has_its_known_counts(nih, real_data):
    first = read_nih_tables(real_data / "nih-metadata" / "Data_Entry_2017.csv.gz")
    assert first.extras.age.isna().sum() == 16
    assert first.extras.age.median() == pytest.approx(nih.extras.age.median(), abs=1)
    assert first.targets.sum()[["Infiltration", "Pneumonia"]].tolist() == [19_870, 1_353]
    assert (first.targets.sum(axis=1) == 0).sum() == 60_412 and set(first.patients) == set(nih.patients)


def test_boxes_have_their_known_counts(nih):
    boxed = nih.images.image.isin(nih.boxes.image)
    patients = set(nih.patients[boxed])
    assert (len(nih.boxes), boxed.sum(), len(patients)) == (984, 880, 726)
    assert (nih.images.patient.isin(patients) & ~boxed).sum() == 15_058
    assert nih.boxes.label.nunique() == 8 and "Infiltration" in set(nih.boxes.label)
    x0, y0, x1, y1 = nih.boxes[CORNERS].to_numpy().T * 512
    assert (np.minimum(x1 - x0, y1 - y0) < 32).sum() == 88


def test_official_split_keeps_its_test_images(nih):
    cohort = split_cohort(nih)
    assert (cohort.images.split == "test").equals(nih.images.split == "test")
    assert (cohort.images.split == "valid").sum() == pytest.approx(86_524 / 8, abs=10)
    assert cohort.images.groupby("patient").split.nunique().max() == 1
    with pytest.raises(InputError, match="official split"):
        check_prior(cohort, "occurrence")


def test_five_folds_are_balanced_and_test_each_image_once(nih):
    boxed, test_counts = nih.images.image.isin(nih.boxes.image), 0
    for fold in range(5):
        images = split_cohort(nih, fold).images
        assert images.groupby("patient").split.nunique().max() == 1
        for mask in (boxed, ~boxed):
            assert get_fractions(images.split[mask]) == pytest.approx([0.7, 0.1, 0.2], abs=0.01)
        test_counts += images.split == "test"
    assert (test_counts == 1).all()


def test_resized_copies_have_the_same_boxes(nih, resized_copies):
    large, small = resized_copies
    assert (len(large), len(set(large.patients)), len(large.boxes)) == (3_569, 2_497, 769)
    assert (len(small), len(set(small.patients))) == (7_917, 2_064)
    for copy in (large, small):
        assert len(copy.boxes.merge(nih.boxes)) == len(copy.boxes) > 0


def test_originals_read_as_gray(real_data):
    image = read_image(real_data / "originals" / "00000004_000.png")  # RGBA
    assert image.shape == (1024, 1024) and image.min() < 0.05 and image.max() > 0.9


def test_dicoms_read_with_bones_bright(real_data):
    images = {path.stem: read_image(path) for path in (real_data / "dicom").iterdir()}
    np.testing.assert_allclose(images.pop("siim_6904_relabelled_MONOCHROME1"), 1 - images["siim_6904"], atol=1e-6)
    assert images["wg04_RG1_J2KI"].shape == (1955, 1841)
    for name, image in images.items():
        height, width = (side // 10 for side in image.shape)
        band = image[3 * height : 5 * height]
        assert band[:, 9 * width // 2 : 11 * width // 2].mean() > band[:, 2 * width : 4 * width].mean() + 0.1, name


def test_duplicates_are_found_across_sizes_and_nothing_else_is(resized_copies):
    large, small = resized_copies
    # `test_ood.py` decodes the large images at this size too, so they share the cache.
    hashes = [cache_images(cohort.images.path.tolist(), size).hashes for cohort, size in ((large, 256), (small, 64))]
    in_both = small.images.image.isin(large.images.image).to_numpy()
    assert in_both.sum() == 582 and np.array_equal(find_duplicates(hashes[1], hashes[0]), in_both)
    for cohort, groups in zip((large, small), map(group_duplicates, hashes), strict=True):
        assert 0 < len(cohort) - len(set(groups)) < 5 and np.array_equal(cohort.patients[groups], cohort.patients)
        assert split_cohort(cohort, 0, groups).images.equals(split_cohort(cohort, 0).images)


def test_real_images_read_alike_at_any_bit_depth(real_data):
    for row, path in enumerate(sorted((real_data / "originals").iterdir())):
        image = read_image(path)[::2, ::2]
        deep = (image * (2 ** (8 + row % 9) - 1)).round().astype(np.uint16)
        deep[:30, :30] = 65535
        assert np.abs(read_image(deep) - image)[30:].max() < 0.002, path.name


def test_kermany_directories_are_read(real_data):
    cohort = split_cohort(read_data(real_data / "kermany"))
    assert len(cohort) == 1_337 and cohort.targets.sum().to_dict() == {"PNEUMONIA": 946}
    assert (cohort.images.split == "test").sum() == 338 and not cohort.images.patient.str.isdigit().any()


def test_google_labels_and_readers_are_read(real_data):
    cohort = read_data(real_data / "nih-expert")
    assert (len(cohort), len(set(cohort.patients))) == (613, 406) and "2424" in cohort.patients
    assert list(match_labels(cohort.labels, NIH_LABELS)[0].values()) == list(NIH_LABELS)
    readers = read_readers(real_data / "nih-expert" / "test_individual_readers.csv", cohort)
    assert len(readers) == 5 and sum(answers.Abnormal.sum() for answers in readers.values()) == 2_080
