"""The OOD detector, on training sets of other kinds and on real radiographs.

`python tests/test_ood.py DIRECTORY` writes results/ood/rates.csv, and needs scikit-image for its sample images.
"""

import sys
from importlib.resources import files
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageOps

from xprotonet_nb.data.cache import cache_images
from xprotonet_nb.data.dicom import Header
from xprotonet_nb.data.images import ResizedImage, read_squares
from xprotonet_nb.data.nih import read_nih
from xprotonet_nb.data.splits import split_cohort
from xprotonet_nb.model.ood import (
    describe_distribution_shift,
    detect_ood,
    detect_ood_cached,
    find_outliers,
    fit_ood_detector,
)


def draw_form():
    page = Image.new("L", (256, 256), 255)
    ImageDraw.Draw(page).text((12, 12), "Request form. Please book a chest image.\n" * 15, 0)
    return page


def draw_screenshot(image):
    desktop = Image.new("L", (image.width * 5 // 2, image.height * 7 // 5), 60)
    desktop.paste(image, (image.width * 3 // 4, image.height // 5))
    return desktop


NON_RADIOGRAPHS = [
    Image.new("L", (256, 256), 0),
    Image.new("L", (256, 256), 255),
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (256, 256), np.uint8)),
    draw_form(),
]
CORRUPTIONS = {
    "turned left": lambda image: image.rotate(90),
    "turned right": lambda image: image.rotate(-90),
    "upside down": lambda image: image.rotate(180),
    "negative": ImageOps.invert,
    "at a quarter of the brightness": lambda image: image.point(lambda level: level // 4),
    "in a white margin": lambda image: ImageOps.expand(image, image.width // 4, 255),
    "in a black margin": lambda image: ImageOps.expand(image, image.width // 4, 0),
    "at 16 px": lambda image: image.resize((16, 16)),
    "blurred by 4% of the side": lambda image: image.filter(ImageFilter.GaussianBlur(image.width / 25)),
    "with two grey levels": lambda image: image.point(lambda level: 255 * (level > 128)),
    "doubled with an overflow": lambda image: Image.fromarray(np.asarray(image) * np.uint8(2)),
    "in a screenshot": draw_screenshot,
}


def pad_image(image, **header):
    return ResizedImage(np.asarray(ImageOps.pad(image, (128, 128))), image.size[::-1], Header(**header))


def get_reasons(detector, images, **header):
    return [result.ood_reason for result in detect_ood(detector, [pad_image(image, **header) for image in images])]


def fit_on_images(images, directory):
    paths = [directory / f"{index}.png" for index in range(len(images))]
    for image, path in zip(images, paths, strict=True):
        image.save(path)
    cache = cache_images(paths, 64)
    return fit_ood_detector(cache, range(6, len(paths)), range(6)), cache


@pytest.fixture(scope="module")
def images(phantoms):
    return [Image.open(path).copy() for path in phantoms.images.path]


def test_a_small_run_accepts_similar_images_and_withholds_the_rest(images, tmp_path):
    detector, _ = fit_on_images(images[:60], tmp_path)
    assert not any(get_reasons(detector, images[60:], modality="radiograph", view="frontal", body_part="chest"))
    assert all(get_reasons(detector, NON_RADIOGRAPHS))
    for name, corrupt in CORRUPTIONS.items():
        assert all(get_reasons(detector, map(corrupt, images[-20:]))), name
    for header in ({"modality": "CT"}, {"view": "lateral"}, {"body_part": "leg"}):
        assert all(value in get_reasons(detector, images[-1:], **header)[0] for value in header.values())


def test_a_run_on_another_view_accepts_that_view_alone(images, tmp_path):
    halves = [image.crop((8, 0, 72, 128)).resize((128, 128)) for image in images]
    detector, _ = fit_on_images(halves[:140], tmp_path)
    assert not any(get_reasons(detector, halves[140:], view="lateral"))
    assert np.mean([bool(reason) for reason in get_reasons(detector, images[140:])]) > 0.7


def test_training_headers_determine_accepted_values(images, tmp_path):
    _, cache = fit_on_images(images[:60], tmp_path)
    cache.headers[:] = [Header(view="oblique")] * 59 + [Header(modality="MR")]
    detector = fit_ood_detector(cache, range(6, 60), range(6))
    assert get_reasons(detector, images[-1:], view="oblique") == [None]
    assert "the view as lateral" in get_reasons(detector, images[-1:], view="lateral")[0]
    assert list(find_outliers(detector, cache, range(60))) == [59]


def test_training_outliers_are_named_and_not_learned(images, tmp_path):
    outliers = [NON_RADIOGRAPHS[0], NON_RADIOGRAPHS[3], images[-1].rotate(90), ImageOps.invert(images[-2])]
    detector, cache = fit_on_images(images[:100] + outliers, tmp_path)
    assert list(find_outliers(detector, cache, range(104))) == [100, 101, 102, 103]


def test_detector_fits_on_blank_images_alone(tmp_path):
    detector, cache = fit_on_images(NON_RADIOGRAPHS[:1] * 8, tmp_path)
    assert np.isfinite(list(detector.limits.values())).all() and len(find_outliers(detector, cache, range(8))) == 8


def measure_rates(data, more_images):
    """Count the withheld images of each set."""
    cohort = split_cohort(read_nih(data / "nih-512"), 0)
    cache = cache_images(cohort.images.path, 256)
    train, valid, test = (np.flatnonzero(cohort.images.split == split) for split in ("train", "valid", "test"))
    detector, other_directory = fit_ood_detector(cache, train, valid), data / "odd"

    patients = set(cohort.images.patient.astype(int))

    def detect_without_headers(paths):
        images = read_squares(sorted(paths), 256)
        return detect_ood(detector, [image._replace(header=Header()) for image in images])

    results = {
        "NIH test images": detect_ood_cached(detector, cache, test),
        "other NIH test images, from the radiologists' set": detect_without_headers(
            path for path in data.glob("nih-expert/images/*") if int(path.name[:8]) not in patients
        ),
        "Kermany's train directory": detect_without_headers(data.glob("kermany/train/*/*")),
        "Kermany's test directory": detect_without_headers(data.glob("kermany/test/*/*")),
        "frontal images of a third hospital": detect_without_headers(other_directory.glob("frontal*")),
        "lateral views": detect_without_headers(other_directory.glob("lateral*")),
        "a head CT, a shoulder MR and a leg, without headers": detect_without_headers(
            other_directory.glob("*_[cm][tr].dcm")
        ),
        "black, white, noise and a form": detect_ood(detector, list(map(pad_image, NON_RADIOGRAPHS))),
    } | {name: detect_without_headers(paths) for name, paths in more_images.items()}
    originals = list(map(Image.fromarray, cache[test]))
    for name, corrupt in CORRUPTIONS.items():
        results[f"NIH test images {name}"] = detect_ood(detector, [pad_image(corrupt(image)) for image in originals])
    rows = {
        name: (len(group), sum(bool(result.ood_reason) for result in group), bool(describe_distribution_shift(group)))
        for name, group in results.items()
    }
    return pd.DataFrame.from_dict(rows, "index", columns=["count", "withheld", "noted as unlike"]).rename_axis("images")


def test_on_real_radiographs(real_data):
    rates = measure_rates(real_data, {})
    rates.loc["NIH test images", ["count", "withheld"]] -= 3  # They are upside down, lateral and a negative
    fractions = rates.withheld / rates["count"]
    assert (fractions[:5] <= [0.006, 0.005, 0.1, 0.1, 0]).all() and (fractions[5:] >= 0.95).all(), fractions
    assert rates["noted as unlike"][:4].tolist() == [False, False, True, True]


if __name__ == "__main__":
    scans = (
        "CT_small MR_small J2K_pixelrep_mismatch examples_overlay examples_palette examples_rgb_color examples_jpeg2k"
    )
    samples = {
        "pydicom's CT, MR and ultrasound, without headers": [
            files("pydicom") / "data" / "test_files" / f"{name}.dcm" for name in scans.split()
        ],
        "scikit-image's photographs and drawings": list((files("skimage") / "data").glob("*.[pj][np]g")),
    }
    measure_rates(Path(sys.argv[1]), samples).to_csv(Path(__file__).parents[1] / "results/ood/rates.csv")
