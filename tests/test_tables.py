"""Users' own tables and directories, on phantoms: each is read correctly, or refused with its cause."""

import shutil
import uuid

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ComputedRadiographyImageStorage, ExplicitVRLittleEndian, generate_uid

from xprotonet_nb.data.cohort import CORNERS
from xprotonet_nb.data.formats import NIH_LABELS
from xprotonet_nb.data.labels import match_labels
from xprotonet_nb.data.splits import split_cohort
from xprotonet_nb.data.tables import inspect_data, read_data, read_readers
from xprotonet_nb.utils import InputError

INDEX = np.arange(40)
IS_POSITIVE = INDEX >= 20


@pytest.fixture
def copy_images(phantoms, tmp_path):
    """Copy phantoms to these names."""

    def copy_to(*names):
        for name, source in zip(names, phantoms.images.path, strict=False):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, tmp_path / name)
        return list(names)

    return copy_to


@pytest.fixture
def read_columns(tmp_path):
    """Save these columns as a table, and read it."""

    def read_table(columns, name="labels.csv", **options):
        pd.DataFrame(columns).to_csv(tmp_path / name, index=False)
        return read_data(tmp_path / name, **options)

    return read_table


@pytest.fixture
def read_study(copy_images, read_columns):
    """Read a table of 40 images of 40 patients, with these columns too."""
    names = copy_images(*(f"{index:03}.png" for index in INDEX))
    return lambda columns, **options: read_columns({"filename": names, "patient": INDEX} | columns, **options)


@pytest.fixture
def read_typed(copy_images, tmp_path):
    """Read a table of four images as it was typed."""
    copy_images("0.png", "1.png", "2.png", "3.png")

    def read_text(text, encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_text(text, encoding=encoding)
        return read_data(tmp_path / "labels.csv", **options)

    return read_text


@pytest.fixture
def write_dicoms(phantoms, tmp_path):
    """Save phantoms as DICOM files with these names, and with a list of values for each tag."""

    def write_files(names, **tags):
        for index, (name, source) in enumerate(zip(names, phantoms.images.path, strict=False)):
            dataset = Dataset()
            dataset.file_meta = FileMetaDataset()
            dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
            dataset.SOPClassUID, dataset.SOPInstanceUID = ComputedRadiographyImageStorage, generate_uid()
            dataset.update({keyword: values[index] for keyword, values in tags.items()})
            dataset.set_pixel_data(np.array(Image.open(source)), "MONOCHROME2", 8)
            (tmp_path / name).parent.mkdir(exist_ok=True)
            dataset.save_as(tmp_path / name, enforce_file_format=True)
        return names

    return write_files


def get_targets(cohort):
    """Return each label's targets, with -1 for masked."""
    return cohort.targets.fillna(-1).to_dict("list")


def get_notices(cohort):
    return "\n".join(cohort.notes)


def get_refusal(read, *arguments, **options):
    with pytest.raises(InputError) as refusal:
        read(*arguments, **options)
    return refusal.value.notice


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("separator", [",", ";", "\t", "|"])
def test_title_empty_rows_and_separator_do_not_change_labels(read_typed, encoding, separator):
    text = "Étude\n\nIMAGE,Patient,Épanchement\n0.png,1,oui\n,,\n1.png,2,Non\n".replace(",", separator)
    assert get_targets(read_typed(text, encoding)) == {"Épanchement": [1, 0]}


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_refused_with_the_remedy(read_typed, encoding):
    refusal = get_refusal(read_typed, "image,Épanchement\n0.png,1", encoding)
    assert refusal.endswith("labels.csv is not UTF-8 text. Save it as 'CSV UTF-8' or as XLSX.")


def test_no_finding_makes_its_blanks_negative(read_study):
    effusion = np.where(IS_POSITIVE, "1", np.where(INDEX % 4 == 0, "0", ""))
    effusion[-1] = ""
    cohort = read_study({"No Finding": np.where(IS_POSITIVE, "", "1"), "Pleural Effusion": effusion})
    assert get_targets(cohort) == {"Pleural Effusion": [0] * 20 + [1] * 19 + [-1]}


@pytest.mark.parametrize(("yes", "no"), [("✓", "X"), ("✔️", "✗"), ("✅", "❌"), ("+", "-"), ("O", "X"), ("Y", "x")])
def test_ambiguous_marks_are_refused_until_mapped(read_study, yes, no):
    columns = {"Effusion": np.where(IS_POSITIVE, yes, no)}
    refusal = get_refusal(read_study, columns)
    assert f"{yes[0]!r} (rows: 20)" in refusal and f"{no!r} (rows: 20)" in refusal
    assert get_targets(read_study(columns, value_map={yes: "yes", no: "no"})) == {"Effusion": IS_POSITIVE.tolist()}


@pytest.mark.parametrize("labels", [None, ["effusion"]])
@pytest.mark.parametrize(
    "text",
    [
        "no effusion and pneumothorax",
        "no effusion, pneumothorax",
        "effusion, no",
        "effusion; maybe",
        "normal|effusion",
        "No Pneumonia",
        "pneumothorax or effusion",
        "effusion?",
        "possible effusion",
        "effusion resolved",
        "kein Effusion",
        "left effusion",
        "Effusion/Loculated",
        "todo",
        "not normal",
        "-",
    ],
)
def test_text_that_is_no_finding_is_refused_until_mapped(read_study, text, labels):
    columns = {"findings": np.repeat([text, "normal", "effusion", "pneumothorax"], 10)}
    refusal = get_refusal(read_study, columns, labels=labels)
    assert f"{text!r} (rows: 10)" in refusal and list(refusal.arguments["value_map"]) == [text]
    assert "effusion" in read_study(columns, labels=labels, value_map=refusal.arguments["value_map"]).labels
    for target, expected in {"normal": 0, "effusion": 1, "uncertain": -1}.items():
        cohort = read_study(columns, labels=labels, value_map={text.upper(): target})
        assert get_targets(cohort)["effusion"] == [expected] * 10 + [0] * 10 + [1] * 10 + [0] * 10


def test_unknown_name_is_a_label_only_by_request(read_study):
    columns = {"findings": np.repeat(["normal", "Erguss", "Phthise", "tb"], 10)}
    value_map = get_refusal(read_study, columns).arguments["value_map"]
    assert read_study(columns, value_map=value_map).labels == ["Erguss", "Phthise", "tb"]
    cohort = read_study(columns, labels=["tuberculosis"])
    assert "Counted as negative for every label: Erguss, Phthise." in cohort.notes


def test_synonym_inside_a_finding_must_be_mapped(read_study):
    columns = {"findings": np.repeat(["normal", "bilateral PTB", "STB", "tb"], 10)}
    value_map = get_refusal(read_study, columns, labels=["tuberculosis"]).arguments["value_map"]
    assert read_study(columns, labels=["tuberculosis"], value_map=value_map).targets.tb.sum() == 30


def test_findings_can_be_chosen_beside_yes_no_columns(read_study):
    columns = {"Labels": np.where(IS_POSITIVE, "['mass', 'edema']", "['normal']"), "Signed": 0}
    for labels in (["edema"], ["Labels", "edema"]):
        assert get_targets(read_study(columns, labels=labels)) == {"edema": IS_POSITIVE.tolist()}


def test_findings_that_differ_in_a_symbol(read_typed):
    cohort = read_typed("image,patient,findings\n0.png,1,Nodule <1cm\n1.png,2,Nodule >1cm\n2.png,3,normal")
    assert get_targets(cohort) == {"Nodule <1cm": [1, 0, 0], "Nodule >1cm": [0, 1, 0]}


@pytest.mark.parametrize("labels", [None, ["label"]])
def test_class_numbers(read_study, labels):
    cohort = read_study({"label": np.repeat([0, 0, 1, 2], 10)}, labels=labels)
    assert cohort.targets.sum().to_dict() == {"label 1": 10, "label 2": 10} and "Read as normal: 0." in cohort.notes


def test_label_names_of_another_site_match(read_study):
    pairs, notices = match_labels(read_study({"Pleural Effusion": IS_POSITIVE, "Fracture": 0}).labels, NIH_LABELS)
    assert pairs == {"Pleural Effusion": "Effusion"}
    assert all(name in " ".join(notices) for name in ("Pleural Effusion as Effusion", "Fracture", "Hernia", "rename"))


@pytest.mark.parametrize(
    ("column", "frontal", "other"),
    [
        ("Frontal/Lateral", "Frontal", "Lateral"),
        ("ViewPosition", "", "LL"),
        ("view", "AP Supine", "Axial"),
        ("Projection", "AP_horizontal", "L"),
        ("View", "PA and lateral", "left lateral"),
        ("is_lateral", "0", "1"),
        ("frontal", "True", "False"),
        ("modality", "X-ray", "CT"),
        ("BodyPartExamined", "CHEST", "ANKLE"),
    ],
)
def test_rows_that_are_not_frontal_are_left_out(read_study, column, frontal, other):
    columns = {column: np.where(INDEX % 5 == 0, other, frontal), "Effusion": IS_POSITIVE}
    cohort = read_study(columns)
    assert cohort.patients.tolist() == [str(index) for index in INDEX if index % 5] and cohort.labels == ["Effusion"]
    assert f"by {column}: 8." in get_notices(cohort) and len(read_study(columns, views="all")) == 40


def test_laterals_can_be_requested(read_study):
    columns = {"view": np.where(INDEX % 5 == 0, "Lateral", "Frontal"), "modality": np.where(INDEX == 0, "CT", "DX")}
    assert len(read_study(columns | {"Effusion": IS_POSITIVE}, views="lateral")) == 7
    assert get_refusal(read_study, {"view": "LL", "Effusion": IS_POSITIVE}).arguments == {"views": "all"}


def test_views_come_from_dicom_headers(write_dicoms, read_columns, tmp_path):
    names = [f"{name}/{index}.dcm" for index, name in enumerate(["Effusion"] * 3 + ["Normal"] * 3)]
    write_dicoms(names, ViewPosition=["PA", "LL", "", "AP", "RL", "LAO"])
    columns = {"file": names, "Effusion": [1, 1, 1, 0, 0, 0]}
    for views, indices in {"frontal": [0, 2, 3], "lateral": [1, 4], "all": range(6)}.items():
        for cohort in (read_data(tmp_path, views=views, format="directories"), read_columns(columns, views=views)):
            assert cohort.images.image.tolist() == [names[index] for index in indices]
            assert cohort.targets.Effusion.tolist() == [index < 3 for index in indices]
    assert "by the DICOM headers: 3." in get_notices(read_columns(columns))


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ({"is_valid": INDEX % 5 == 0}, {"train": 32, "valid": 8}),
        ({"isTest": INDEX % 5 == 0, "is_val": INDEX % 10 == 1}, {"train": 28, "valid": 4, "test": 8}),
        ({"train": INDEX % 5 != 0}, {"train": 32, "test": 8}),
        ({"is_valid": INDEX != 0}, {"": 40}),
        ({"test": IS_POSITIVE, "kfold": INDEX % 2, "exclude": 0, "double_checked": 1, "invalid": INDEX == 0}, {"": 40}),
    ],
)
def test_bookkeeping_flags_are_not_labels(read_study, flags, counts):
    cohort = read_study({"Effusion": IS_POSITIVE} | flags)
    assert cohort.labels == ["Effusion"] and cohort.images.split.value_counts().to_dict() == counts


@pytest.mark.parametrize("error", ["#N/A", "#DIV/0!", "#REF!"])
def test_error_cell_takes_no_other_rows_value(read_typed, tmp_path, error):
    def read_workbook(*row):
        workbook = openpyxl.Workbook()
        for cells in (["image", "patient", "Mass"], ["0.png", 1, 0], row, ["2.png", 3, 1]):
            workbook.active.append(cells)
        workbook.save(tmp_path / "labels.xlsx")
        return read_data(tmp_path / "labels.xlsx")

    cohort = read_workbook("1.png", 2, error)
    assert get_targets(cohort) == {"Mass": [0, -1, 1]} and "unknown, and so masked: 1" in get_notices(cohort)
    assert get_targets(read_typed(f"image,findings\n0.png,normal\n1.png,{error}\n2.png,Mass")) == get_targets(cohort)
    assert "row 3" in get_refusal(read_workbook, error, 2, 1) and "row 3" in get_refusal(read_workbook, "1.png", error)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("image,patient,findings\n0.png,1,Mass,Effusion\n1.png,2,Effusion", "row 2.*'Effusion' lies beyond"),
        ("image,patient,findings,\n0.png,1,Mass,Effusion\n1.png,2,Effusion,", "row 2.*'Effusion' lies beyond"),
        ("image;patient;Mass;\n0.png;1;1;\n1.png;2;0;1", "row 3.*'1' lies beyond"),
        ('image,patient,Mass,notes\n0.png,1,1,"big\n1.png,2,0,ok\n2.png,3,0,2" wide\n3.png,4,1,', "row 2: a stray"),
        ('notes;image;Mass\n;0;1\n"big;1;1\nsmall";2;0\n;3;0', "row 3: a stray"),
        ('image,Mass,notes\r\n0.png,1,\r\n1.png,1,"big\r\n2.png,0,', "row 3: a stray"),
    ],
)
@pytest.mark.parametrize("labels", [None, ["Mass"]])
def test_broken_rows_are_named(read_typed, text, cause, labels):
    with pytest.raises(InputError, match=cause):
        read_typed(text, labels=labels)


def test_unnamed_column_is_ignored_once_labels_are_named(read_typed):
    text = "image,finding,notes,\n0.png,COVID-19,seen,a publisher's notice\n1.png,No Finding,seen,"
    assert "lies beyond" in get_refusal(read_typed, text)
    cohort = read_typed(text, labels=["finding"])
    assert get_targets(cohort) == {"COVID-19": [1, 0]} and "column without a name: 1" in get_notices(cohort)


@pytest.mark.parametrize("spelling", ["'007", "007\u200b", "\ufeff007", '="007"', "\u200e007", "0 07", "7", "7.0"])
def test_spellings_of_an_id_are_one_patient(read_columns, copy_images, spelling):
    columns = {"image": copy_images("a.png", "b.png"), "patient": ["007", spelling], "Mass": 1}
    cohort = read_columns(columns | {"split": ["train", "test"]})
    assert cohort.patients.tolist() == ["007", "007"] and "007" in get_refusal(split_cohort, cohort)


@pytest.mark.parametrize("names", [["p1/a.png", "p9/b.png"], ["old/p1/a.png", "old/p9/b.png"], ["a.png", "b.png"]])
def test_file_of_another_patient_is_not_taken(copy_images, read_columns, names):
    copy_images("p1/a.png", "p2/b.png")
    columns = {"image": names, "patient": [1, 9], "Mass": [1, 0]}
    assert "1 of 2 images are missing" in get_refusal(read_columns, columns)
    assert read_columns(columns, allow_missing=True).missing == (names[1],)


def test_allow_missing_drops_undecodable_images(read_typed, tmp_path):
    (tmp_path / "1.png").write_bytes((tmp_path / "1.png").read_bytes()[:200])
    (tmp_path / "2.png").write_bytes(b"")
    cohort = read_typed("image,Mass\n0.png,1\n1.png,1\n2.png,0\n3.png,0\n4.png,0", allow_missing=True)
    assert cohort.images.image.tolist() == ["0.png", "3.png"] and cohort.missing == ("1.png", "2.png", "4.png")
    assert "can't be decoded: 1.png, 2.png." in get_notices(cohort)


@pytest.mark.parametrize("column", ["PngPath", "Bild"])
def test_patient_id_is_not_the_image_column(copy_images, read_columns, column):
    names = copy_images("id_1/a.png", "id_1/b.png")
    cohort = read_columns({column: names, "PatientID": "id_1", "Effusion": [1, 0]})
    assert cohort.images.image.tolist() == ["a.png", "b.png"] and cohort.patients.tolist() == ["id_1"] * 2


def test_labels_by_study(copy_images, read_columns):
    copy_images(*(f"files/p{100 + index}/s{500 + index}/view.png" for index in INDEX[1:]), "files/p139/s539/again.png")
    columns = {"subject_id": 100 + INDEX, "study_id": 500 + INDEX, "Pleural Effusion": IS_POSITIVE * 1.0}
    cohort = read_columns(columns, allow_missing=True)
    assert cohort.missing == ("study 500 (row 2)",) and cohort.images.patient.nunique() == 39
    assert get_targets(cohort) == {"Pleural Effusion": [*IS_POSITIVE[1:], 1]}
    assert cohort.images.image.str[1:4].tolist() == cohort.patients.tolist()


def test_missing_studies_of_two_patients_stay_apart(copy_images, read_columns):
    copy_images("p1/s1/a.png", "p2/s2/a.png")
    columns = {"patient": [1, 2, 1, 2, 3], "study_id": [1, 2, 2, 1, 1], "Mass": [1, 0, 0, 1, 0]}
    assert get_targets(read_columns(columns, allow_missing=True)) == {"Mass": [1, 0]}


def test_boxes_that_match_nothing_are_named(read_typed, tmp_path):
    rows = [f"{start},9,9,50,50" for start in ("0.png,Mass", "1.png,Masses", "x2.png,Mass", "3.png,Mass")]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,label,x_min,y_min,x_max,y_max", *rows]))
    cohort = read_typed("image,Mass\n0.png,1\n1.png,1\n2.png,1\n3.png,0", boxes=tmp_path / "boxes.csv")
    assert cohort.boxes.image.tolist() == ["0.png"]
    assert all(name in get_notices(cohort) for name in ("Masses", "x2", "3.png"))


def test_box_table_without_a_label_column(read_typed, tmp_path):
    (tmp_path / "boxes.csv").write_text("image,x_min,y_min,x_max,y_max\n0.png,32,32,64,96")
    cohort = read_typed("image,Mass\n0.png,1", boxes=tmp_path / "boxes.csv")
    assert cohort.boxes.to_numpy().tolist() == [["0.png", "Mass", 0.25, 0.25, 0.5, 0.75]]
    refusal = get_refusal(read_typed, "image,Mass,Edema\n0.png,1,1", boxes=tmp_path / "boxes.csv")
    assert "boxes.csv needs a column 'label'" in refusal and "Mass, Edema" in refusal


@pytest.mark.parametrize("column", ["Bild", "image"])
def test_box_table_may_use_the_named_image_column(read_typed, tmp_path, column):
    options = {"image_column": "Bild", "boxes": tmp_path / "boxes.csv"}
    header = f"{column},x_min,y_min,x_max,y_max\n"
    options["boxes"].write_text(header + "0,32,32,64,96")
    assert read_typed("Bild,Mass\n0,1", **options).boxes.image.tolist() == ["0.png"]
    options["boxes"].write_text(header)
    assert "boxes.csv has no rows" in get_refusal(read_typed, "Bild,Mass\n0,1", **options)


def test_boxes_on_a_resized_copy(read_study):
    corners = {"x_min": 600, "y_min": 1300, "x_max": 1600, "y_max": 1800}
    columns = {name: np.where(IS_POSITIVE, str(value), "") for name, value in corners.items()}
    columns["class_name"] = np.where(IS_POSITIVE, "Effusion", "No finding")
    cohort = read_study(columns)
    assert get_targets(cohort) == {"Effusion": IS_POSITIVE.tolist()}
    assert cohort.boxes.empty and "image_width" in get_notices(cohort)
    assert read_study(columns | {"dim0": 2000, "dim1": 3200}).boxes.iloc[0, 2:].tolist() == [0.1875, 0.65, 0.5, 0.9]


def test_target_beside_boxes_is_not_pneumonia(read_study):
    columns = {name: np.where(IS_POSITIVE, "30", "") for name in ("x", "y", "width", "height")}
    cohort = read_study(columns | {"target": IS_POSITIVE * 1})
    assert cohort.labels == ["target"] and len(cohort.boxes) == 20


def test_boxes_turn_with_a_mirrored_dicom(write_dicoms, read_columns):
    names = write_dicoms(["a.dcm", "b.dcm"], PatientOrientation=[["L", "F"], ["R", "F"]])
    cohort = read_columns({"file": names, "label": "Mass", "x": 0, "y": 32, "w": 32, "h": 32})
    assert cohort.boxes[CORNERS].to_numpy().tolist() == [[0, 0.25, 0.25, 0.5], [0.75, 0.25, 1, 0.5]]


@pytest.mark.parametrize("labels", [None, ["EncodedPixels"]])
def test_run_length_masks_give_a_label_and_boxes(read_study, labels):
    cohort = read_study({"EncodedPixels": np.where(IS_POSITIVE, "4128 32 96 32", "-1")}, labels=labels)
    assert get_targets(cohort) == {"EncodedPixels": IS_POSITIVE.tolist()} and len(cohort.boxes) == 20
    assert (cohort.boxes[CORNERS] * 128 == [32, 32, 34, 64]).all(axis=None)
    cohort = read_study({"EncodedPixels": np.where(IS_POSITIVE, "10 5 138 5 266 5", "-1")}, labels=labels)
    assert cohort.targets.sum().item() == 20 and "No box is used" in get_notices(cohort)


@pytest.mark.parametrize("mode", ["L", "1", "P", "RGBA", "I;16"])
def test_each_region_of_a_png_mask_is_a_box(read_typed, tmp_path, mode):
    pixels = np.zeros((40, 80), np.uint8)
    (tmp_path / "masks").mkdir()
    Image.fromarray(pixels).convert(mode).save(tmp_path / "masks/1.png")
    pixels[10:20, 20:40] = pixels[30:, 60:] = 255
    Image.fromarray(pixels).convert(mode).save(tmp_path / "masks/0.png")
    expected = [["0.png", "Mass", 0.25, 0.25, 0.5, 0.5], ["0.png", "Mass", 0.75, 0.75, 1, 1]]
    (tmp_path / "boxes.csv").write_text("image,mask_path\n0.png,masks/0.png")
    for text, boxes in [
        ("image,Mass,mask\n0.png,1,masks/0.png\n1.png,0,", None),
        ("image,findings,mask\n0.png,Mass,0.png\n1.png,normal,1.png", None),
        ("image,Mass_mask\n0.png,masks\\0.png\n1.png,masks\\1.png", None),
        ("image,Mass\n0.png,1\n1.png,0", tmp_path / "boxes.csv"),
    ]:
        cohort = read_typed(text, boxes=boxes)
        assert cohort.boxes.to_numpy().tolist() == expected and get_targets(cohort) == {"Mass": [1, 0]}
    assert "lung_mask" in get_refusal(read_typed, "image,Mass,mask\n0.png,1,0.png\n1.png,0,0.png")
    assert read_typed("image,Mass,lung_mask\n0.png,1,0.png\n1.png,0,0.png").boxes.empty


def test_directory_for_each_class(copy_images, tmp_path):
    splits = np.array(["train", "train", "train", "val", "test"])[INDEX % 5]
    classes = np.where(IS_POSITIVE, "PNEUMONIA", "NORMAL")
    copy_images(*(f"{splits[index]}/{classes[index]}/person{index}_1.png" for index in INDEX))
    (tmp_path / "scores.csv").write_text("image,Pneumonia\nperson0_1.png,0.25")
    cohort = split_cohort(read_data(tmp_path))
    assert cohort.targets.sum().to_dict() == {"PNEUMONIA": 20} and "Read as normal: NORMAL." in cohort.notes
    assert set(cohort.patients) == {f"person{index}" for index in INDEX}
    assert cohort.images.split.value_counts().to_dict() == {"train": 24, "valid": 8, "test": 8}


@pytest.mark.parametrize(
    ("classes", "options", "expected"),
    [
        (["health", "sick", "tb"], {}, {"sick": [0, 1, 0], "tb": [0, 0, 1]}),
        (["0", "1", "2"], {}, {"class 1": [0, 1, 0], "class 2": [0, 0, 1]}),
        (["no", "yes"], {}, {"class": [0, 1]}),
        (["Erguss", "Gesund"], {"labels": ["erguss"]}, {"Erguss": [1, 0]}),
        (["COVID", "Non-COVID"], {"value_map": {"non-covid": "normal"}}, {"COVID": [1, 0]}),
    ],
)
def test_class_names(copy_images, tmp_path, classes, options, expected):
    copy_images(*(f"{name}/{index}.png" for index, name in enumerate(classes)))
    assert get_targets(read_data(tmp_path, **options)) == expected
    if options:
        assert "normal" in get_refusal(read_data, tmp_path)


def test_classes_without_a_normal_one_get_a_notice(copy_images, tmp_path):
    copy_images("Edema/a.png", "Mass/b.png")
    shutil.copy(tmp_path / "Edema/a.png", tmp_path / "Mass")
    cohort = read_data(tmp_path)
    assert get_targets(cohort) == {"Edema": [1, 0], "Mass": [1, 1]}
    assert "every image is positive for something. Name the normal one with value_map" in get_notices(cohort)


def test_subdirectories_of_classes_are_patients(copy_images, tmp_path):
    copy_images(*(f"{('Normal', 'TB')[index % 2]}/{index // 2}/{index}.png" for index in range(24)))
    cohort = read_data(tmp_path)
    assert cohort.has_patients and cohort.images.patient.nunique() == 12 and cohort.extras.columns.empty


def test_broken_table_is_not_passed_over(copy_images, tmp_path):
    copy_images("Normal/0.png", "Mass/1.png")
    for text, cause in {"image,Mass\n0.png,1,1\n1.png,0": "lies beyond", "image,Mass\n0.png,1\n1.png,l": "'l'"}.items():
        (tmp_path / "labels.csv").write_text(text)
        assert cause in get_refusal(read_data, tmp_path)


def test_patients_come_from_dicom_headers(write_dicoms, read_columns, tmp_path):
    names = [f"{'Effusion' if IS_POSITIVE[index] else 'Normal'}/{index}.dcm" for index in INDEX]
    write_dicoms(names, PatientID=[f"MRN{number}" for number in INDEX // 4])
    for cohort in (read_data(tmp_path), read_columns({"file": names, "Effusion": IS_POSITIVE})):
        patients = cohort.images.set_index("image").patient[names]
        assert cohort.has_patients and pd.factorize(patients)[0].tolist() == (INDEX // 4).tolist()
        assert "MRN" not in cohort.images.drop(columns="path").to_string() + get_notices(cohort)
    (tmp_path / names[0]).unlink()
    assert read_data(tmp_path / "labels.csv", allow_missing=True).has_patients


@pytest.mark.parametrize("patients", [["STUDY-7"] * 40, ["", *map(str, INDEX[1:] // 2)]], ids=["one", "incomplete"])
def test_headers_that_do_not_name_every_patient(write_dicoms, read_columns, patients):
    names = write_dicoms([f"{index}.dcm" for index in INDEX], PatientID=patients)
    assert not read_columns({"file": names, "Effusion": IS_POSITIVE}).has_patients


def test_random_ids_of_images_are_not_patients(write_dicoms, read_columns):
    ids = [str(uuid.UUID(int=index + 1)) for index in range(4)]
    names = write_dicoms([f"{name}.dcm" for name in ids], PatientID=ids)
    for columns in ({"path": names}, {"path": names, "patientId": ids}):
        cohort = read_columns(columns | {"Pneumonia": [0, 0, 1, 1]})
        assert not cohort.has_patients and "no patient ids" in get_refusal(split_cohort, cohort)


def test_other_columns_are_kept_unless_they_identify(read_study):
    columns = {"Sex": "F", "Age": INDEX + 30, "Patient name": "A. Example", "Date of birth": "1960-01-31"}
    cohort = read_study({"view": np.where(INDEX == 0, "LL", "PA"), "Effusion": IS_POSITIVE} | columns)
    assert list(cohort.extras) == ["view", "Sex", "Age"] and cohort.extras.Age.tolist() == (INDEX[1:] + 30).tolist()


def test_readers_ignore_case_and_use_the_value_map(read_typed, tmp_path):
    cohort = read_typed("image,Mass\n0.png,1\n1.png,0", value_map={"seen": "yes"})
    text = "Image ID,Reader ID,Mass\n0.png,Anna,seen\n1.png,ANNA,HEDGE\n0.png,Ben,YES\n1.png,ben,NO"
    (tmp_path / "readers.csv").write_text(text)
    readers = read_readers(tmp_path / "readers.csv", cohort)
    assert {name: table.Mass.fillna(-1).tolist() for name, table in readers.items()} == {"Anna": [1, -1], "Ben": [1, 0]}


def test_inspect_reports_what_was_read(read_typed, tmp_path):
    text = "image,patient,split,view,findings,ward\n0.png,1,train,PA,Mass,a\n1.png,1,train,LL,Mass,a\n"
    read_typed(text + "2.png,2,test,AP,normal,b")
    report = str(inspect_data(tmp_path))
    expected = [
        "Format: table",
        "patient: patient",
        "findings: findings",
        "ward: not a label",
        "'Mass' (rows: 1) -> Mass",
    ]
    expected += ["Mass 1 1 0 0", "test 1 1", "2 images, 2 patients", "by view: 1."]
    assert [line for line in expected if line not in " ".join(report.split())] == []

    (tmp_path / "labels.csv").write_text(text + "2.png,2,test,AP,todo,b")
    inspection = inspect_data(tmp_path)
    assert "  findings: 'todo' (rows: 1) -> REFUSED" in inspection.lines and "  findings: findings" in inspection.lines
    assert inspection.error.notice.arguments["value_map"] == {"todo": "unknown"}
