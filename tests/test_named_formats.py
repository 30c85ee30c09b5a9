"""Each public data set, as a miniature of its download with phantoms for images."""

import json
import shutil
from pathlib import Path

import pytest

from xprotonet_nb.data.cohort import CORNERS
from xprotonet_nb.data.formats import NIH_LABELS
from xprotonet_nb.data.nih import read_nih
from xprotonet_nb.data.tables import read_data, read_readers
from xprotonet_nb.utils import InputError

MINED_COLUMNS = "No Finding,Edema,Support Devices"
CHEXPERT_HEADER = f"Path,Sex,Age,Frontal/Lateral,AP/PA,{MINED_COLUMNS}\n"
NIH_HEADER = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position"
BOX_COLUMNS = "x_min,y_min,x_max,y_max"


@pytest.fixture
def write_download(phantoms, tmp_path):
    """Write these images and text files, and return their directory."""

    def write_files(images, tables):
        for name in [*images, *tables]:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        for name, source in zip(images, phantoms.images.path, strict=False):
            shutil.copyfile(source, tmp_path / name)
        for name, text in tables.items():
            (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path

    return write_files


def assert_cohort(cohort, format_name, targets):
    assert any(notice.startswith(f"Read in the format {format_name}:") for notice in cohort.notes)
    assert cohort.targets.fillna(-1).to_dict("list") == targets


def test_nih_label_file_stands_for_its_directory(phantoms):
    directory = Path(phantoms.images.path[0]).parents[1]
    cohort = read_data(directory / "Data_Entry_2017.csv")
    assert cohort.labels == list(NIH_LABELS) and len(cohort.boxes) == len(phantoms.boxes)
    assert cohort.images.equals(read_data(directory).images)
    assert read_data(directory, labels=["mass"]).targets.Mass.equals(cohort.targets.Mass)


def test_nih_subset_without_boxes(write_download):
    labels = f"{NIH_HEADER}\n00000001_000.png,Hernai,0,1,57,M,PA"
    tables = {"subset.csv": labels, "BBox_List_2017.csv": "Image Index,Finding Label,Bbox [x,y,w,h],,,\n"}
    cohort = read_nih(write_download(["images/00000001_000.jpg"], tables), value_map={"Hernai": "Hernia"})
    assert_cohort(cohort, "nih", {label: [label == "Hernia"] for label in NIH_LABELS})
    assert cohort.boxes.empty and cohort.images.image.tolist() == ["00000001_000.png"]


def test_nih_keeps_a_box_that_its_labels_miss(write_download):
    tables = {
        "Data_Entry_2017.csv": f"{NIH_HEADER}\n1_0.png,No Finding,0,1,57,M,PA",
        "BBox_List_2017.csv": "Image Index,Finding Label,Bbox [x,y,w,h],,,\n1_0.png,Mass,256,256,256,512",
    }
    cohort = read_nih(write_download(["1_0.png"], tables))
    assert cohort.boxes.to_numpy().tolist() == [["1_0.png", "Mass", 0.25, 0.25, 0.5, 0.75]]


def test_google(write_download):
    header = "Fracture,Pneumothorax,Airspace opacity"
    tables = {
        "test_labels.csv": f"{NIH_HEADER},{header},Nodule or mass,Set Id\n1_0.png,Edema,0,1,60,M,AP,NO,NO,YES,NO,test",
        "readers.csv": f"Image ID,Patient ID,Reader ID,{header},Nodule/mass\n1_0.png,1,7,NO,ABSENT,PRESENT,HEDGE",
    }
    directory = write_download(["images/1_0.png"], tables)
    cohort = read_data(directory)
    assert_cohort(
        cohort, "google", {"Fracture": [0], "Pneumothorax": [0], "Airspace opacity": [1], "Nodule or mass": [0]}
    )
    assert read_readers(directory / "readers.csv", cohort)["7"].fillna(-1).iloc[0].tolist() == [0, 0, 1, -1]


@pytest.mark.parametrize(
    ("tables", "train"),
    [("", "train"), ("CheXpert-v1.0/", "CheXpert-v1.0/train"), ("CheXpert batch 1/", "CheXpert batch 2 (train 1)")],
)
def test_chexpert(write_download, tables, train):
    rows = (
        "CheXpert-v1.0/train/patient00002/study1/view1.jpg,Female,68,Frontal,AP,1.0,,1.0\n"
        "CheXpert-v1.0/train/patient00003/study1/view1.jpg,Male,41,Frontal,LL,,-1.0,0.0\n"
        "CheXpert-v1.0/train/patient00003/study1/view2.jpg,Male,41,Lateral,,,-1.0,\n"
    )
    valid_row = "CheXpert-v1.0/valid/patient64541/study1/view1.jpg,Male,73,Frontal,PA,0.0,1.0,0.0"
    parents = [f"{train}/patient00002", f"{train}/patient00003", f"{tables}valid/patient64541"]
    texts = {f"{tables}train.csv": CHEXPERT_HEADER + rows, f"{tables}valid.csv": CHEXPERT_HEADER + valid_row}
    directory = write_download([f"{parent}/study1/view1.jpg" for parent in parents], texts)
    cohort = read_data(directory)
    assert_cohort(cohort, "chexpert", {"Edema": [0, -1, 1], "Support Devices": [1, 0, 0]})
    assert cohort.images.split.tolist() == ["train", "train", "test"] and cohort.extras.Age.tolist() == [68, 41, 73]
    assert cohort.patients.tolist() == ["patient00002", "patient00003", "patient64541"]
    cohort = read_data(directory / tables / "train.csv", uncertain="positive")
    assert_cohort(cohort, "chexpert", {"Edema": [0, 1], "Support Devices": [1, 0]})


def test_mimic(write_download):
    tables = {
        "chexpert": f"subject_id,study_id,{MINED_COLUMNS}\n10000001,51,,,1.0\n10000002,52,,1.0,0.0",
        "metadata": "dicom_id,subject_id,study_id,ViewPosition\na,10000001,51,PA\nb,10000001,51,LL\nc,10000002,52,AP",
        "split": "dicom_id,study_id,subject_id,split\na,51,10000001,train\nb,51,10000001,train\nc,52,10000002,validate",
    }
    images = ["files/p10/p10000001/s51/a.jpg", "files/p10/p10000002/s52/c.jpg"]
    directory = write_download(images, {f"mimic-cxr-2.0.0-{name}.csv": text for name, text in tables.items()})
    cohort = read_data(directory)
    assert_cohort(cohort, "mimic", {"Edema": [0, 1], "Support Devices": [1, 0]})
    assert cohort.images.split.tolist() == ["train", "valid"] and cohort.patients.tolist() == ["10000001", "10000002"]
    assert read_data(directory, blank="mask").targets.Edema.isna().tolist() == [True, False]


def test_brax(write_download):
    text = (
        f"DicomPath,PngPath,PatientID,PatientSex,PatientAge,AccessionNumber,{MINED_COLUMNS},ViewPosition,Manufacturer\n"
        "Anonymized_DICOMs/id_1/a.dcm,images/id_1/a.png,id_1,F,85 or more,7,,1.0,,PA,1\n"
        "Anonymized_DICOMs/id_1/b.dcm,images/id_1/b.png,id_1,F,85 or more,7,,1.0,,L,1\n"
        "Anonymized_DICOMs/id_2/c.dcm,images/id_2/c.png,id_2,M,40,8,,0.0,1.0,AP,0\n"
    )
    cohort = read_data(write_download(["images/id_1/a.png", "images/id_2/c.png"], {"master_spreadsheet.csv": text}))
    assert_cohort(cohort, "brax", {"Edema": [1, 0], "Support Devices": [0, 1]})
    assert cohort.patients.tolist() == ["id_1", "id_2"] and cohort.extras.PatientAge.tolist() == [85, 40]


def test_padchest(write_download):
    text = """,ImageID,PatientID,Projection,PixelRepresentation_DICOM,Labels
0,a.png,1,PA,0,"['laminar atelectasis', ' subcutaneous emphysema', 'pseudonodule']"
1,b.png,1,L,0,['atelectasis']
2,c.png,2,AP_horizontal,0,"['emphysema', '', 'multiple nodules']"
3,d.png,3,PA,0,"['unchanged', 'atelectasis']"
4,e.png,4,PA,0,nan
"""
    directory = write_download(["0/a.png", "0/c.png", "1/d.png", "1/e.png"], {"PADCHEST_labels.csv": text})
    cohort = read_data(directory, labels=["atelectasis", "emphysema", "nodule"])
    assert_cohort(
        cohort, "padchest", {"atelectasis": [1, 0, 1, -1], "emphysema": [0, 1, -1, -1], "nodule": [0, 1, -1, -1]}
    )
    assert "Counted as negative for every label: subcutaneous emphysema, pseudonodule." in cohort.notes


def test_covid(write_download):
    text = """patientid,offset,finding,RT_PCR_positive,survival,view,modality,folder,filename,other_notes,
2,0,Pneumonia/Viral/COVID-19,Y,Y,PA,X-ray,images,a.jpeg,,a publisher's notice
2,0,Pneumonia/Viral/COVID-19,Y,Y,Axial,CT,volumes,b.nii.gz,,
3,1,Pneumonia,,N,AP Supine,X-ray,images,c.png,,
4,,todo,,,PA,X-ray,images,d.png,,
5,,No Finding,,,PA,X-ray,images,e.png,,
"""
    directory = write_download(["images/a.jpeg", *(f"images/{name}.png" for name in "cde")], {"metadata.csv": text})
    expected = {"COVID-19": [1, 0, -1, 0], "Pneumonia": [1, 1, -1, 0], "Viral": [1, 0, -1, 0]}
    assert_cohort(read_data(directory), "covid", expected)


def test_vindr_from_kaggle(write_download):
    text = (
        f"image_id,class_name,class_id,rad_id,{BOX_COLUMNS}\na,No finding,14,R1,,,,\nb,Nodule/Mass,8,R1,32,16,64,96\n"
        "b,Cardiomegaly,3,R1,8,8,80,80\nb,Cardiomegaly,3,R2,8,8,80,90\nb,No finding,14,R3,,,,\n"
    )
    directory = write_download(["train/a.png", "train/b.png"], {"train.csv": text})
    cohort = read_data(directory)
    assert_cohort(cohort, "vindr", {"Cardiomegaly": [0, 1], "Nodule/Mass": [0, 1]})
    assert cohort.boxes.iloc[0].tolist() == ["b.png", "Nodule/Mass", 0.25, 0.125, 0.5, 0.75] and not cohort.has_patients
    cohort = read_data(directory, vote="majority")
    assert cohort.targets["Nodule/Mass"].sum() == 0 and len(cohort.boxes) == 2


def test_vindr_from_physionet(write_download):
    labels = "Aortic enlargement,Enlarged PA,Nodule/Mass"
    tables = {
        "image_labels_train": f"image_id,rad_id,{labels},Other diseases,No finding\na,R1,0,0,1,0,0\na,R2,0,0,0,0,1",
        "image_labels_test": f"image_id,{labels},Other disease,No finding\nb,1,0,0,1,0",
        "annotations_train": f"image_id,rad_id,class_name,{BOX_COLUMNS}\na,R1,Nodule/Mass,8,8,80,80",
        "annotations_test": f"image_id,class_name,{BOX_COLUMNS}\nb,Aortic enlargement,8,8,80,80",
    }
    texts = {f"annotations/{name}.csv": text for name, text in tables.items()}
    directory = write_download(["train/a.png", "test/b.png"], texts)
    cohort = read_data(directory)
    expected = {"Aortic enlargement": [0, 1], "Enlarged PA": [0, 0], "Nodule/Mass": [1, 0], "Other diseases": [0, 1]}
    assert_cohort(cohort, "vindr", expected)
    assert cohort.images.split.tolist() == ["train", "test"] and len(cohort.boxes) == 2
    assert read_data(directory / "annotations/image_labels_test.csv").boxes.label.tolist() == ["Aortic enlargement"]


def test_rsna(write_download):
    tables = {
        "stage_2_train_labels.csv": "patientId,x,y,width,height,Target\na,,,,,0\nb,64,32,32,64,1\nb,512,256,256,256,1",
        "stage_2_detailed_class_info.csv": "patientId,class\na,No Lung Opacity / Not Normal\nb,Lung Opacity",
    }
    directory = write_download(["stage_2_train_images/a.png", "stage_2_train_images/b.png"], tables)
    cohort = read_data(directory)
    assert_cohort(cohort, "rsna", {"Pneumonia": [0, 1]})
    assert cohort.boxes[CORNERS].iloc[1].tolist() == [0.5, 0.25, 0.75, 0.5] and not cohort.has_patients
    assert_cohort(read_data(directory / "stage_2_detailed_class_info.csv"), "rsna", {"Lung Opacity": [0, 1]})


def test_siim(write_download):
    text = f"ImageId, EncodedPixels\na, -1\nb, {256 * 1024 + 512} 128 896 128\nb, 0 1\n"
    cohort = read_data(
        write_download(["dicom-images-train/1/a.png", "dicom-images-train/2/b.png"], {"train-rle.csv": text})
    )
    assert_cohort(cohort, "siim", {"Pneumothorax": [0, 1]})
    assert (cohort.boxes[CORNERS] * 1024).to_numpy().tolist() == [[256, 512, 258, 640], [0, 0, 1, 1]]


@pytest.mark.parametrize(("name", "prefix"), [("shenzhen", "CHNCXR"), ("montgomery", "MCUCXR")])
def test_shenzhen_and_montgomery(write_download, name, prefix):
    files = [f"{prefix}_0001_0.png", f"{prefix}_0002_1.png"]
    images = [f"Set/{parent}/{file}" for parent in ("CXR_png", "ManualMask/leftMask") for file in files]
    directory = write_download(images, {})
    assert_cohort(read_data(directory), name, {"Tuberculosis": [0, 1]})
    text = f"study_id,sex,age,findings\n{files[0]},Male,40,normal\n{files[1]},Male,50,STB"
    cohort = read_data(write_download([], {f"{name}_metadata.csv": text}), labels=["tuberculosis"])
    assert_cohort(cohort, name, {"Tuberculosis": [0, 1]})
    assert cohort.extras.age.tolist() == [40, 50]
    (directory / f"{name}_metadata.csv").write_text(f"image,Cavity\n{files[0]},1")
    assert read_data(directory).labels == ["Cavity"]


@pytest.mark.parametrize("source", ["authors", "kaggle"])
def test_tbx11k(write_download, source):
    def encode_coco(names, annotations):
        images = [{"id": index, "file_name": name, "height": 512, "width": 512} for index, name in enumerate(names)]
        return json.dumps({"images": images, "annotations": annotations})

    box = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [128.0, 64, 128, 192]}
    tables = {
        "TBX11K/annotations/json/TBX11K_train.json": encode_coco(["health/h1.png", "tb/tb1.png"], [box]),
        "TBX11K/annotations/json/TBX11K_val.json": encode_coco(["sick/s1.png"], []),
    }
    text = """fname,image_height,image_width,source,bbox,target,tb_type,image_type
h1.png,512,512,train,none,no_tb,none,healthy
tb1.png,512,512,train,"{'xmin': 128.0, 'ymin': 64, 'width': 128, 'height': 192}",tb,active_tb,tb
s1.png,512,512,val,none,no_tb,none,sick_but_no_tb
"""
    images = [f"TBX11K/imgs/{name}.png" for name in ("health/h1", "tb/tb1", "sick/s1", "test/unknown_1")]
    cohort = read_data(write_download(images, tables if source == "authors" else {"data.csv": text}))
    assert_cohort(cohort, "tbx11k", {"sick": [0, 0, 1], "tb": [0, 1, 0]})
    assert cohort.images.split.tolist() == ["train", "train", "test"]
    assert cohort.boxes.to_numpy().tolist() == [["tb/tb1.png", "tb", 0.25, 0.125, 0.5, 0.5]]


def test_format_can_be_chosen(write_download):
    directory = write_download(["a.png", "b.png"], {"labels.csv": "Path,Edema,Mass\na.png,,1\nb.png,1,0"})
    assert read_data(directory).targets.Edema.isna().tolist() == [True, False]
    assert_cohort(read_data(directory, format="chexpert"), "chexpert", {"Edema": [0, 1], "Mass": [1, 0]})
    for name, cause in {"padchest": "no column imageid", "rsna": "no column", "chestnut": "Choose from nih,"}.items():
        with pytest.raises(InputError, match=cause):
            read_data(directory / "labels.csv", format=name)
