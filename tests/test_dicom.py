"""One phantom, stored in each of the ways that DICOM allows, and in some that it doesn't."""

import copy
import io
import subprocess
import sys

import gdcm
import numpy as np
import openjpeg
import pytest
from PIL import Image
from pydicom import Dataset, dcmread, dcmwrite, uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate, generate_frames

from xprotonet_nb.data.cache import cache_images, read_cached_images
from xprotonet_nb.data.dicom import Header, hash_patient
from xprotonet_nb.data.images import read_file_frame, read_headers, read_image, read_square
from xprotonet_nb.data.orientation import FileFrame
from xprotonet_nb.data.phantoms import _draw_phantom
from xprotonet_nb.utils import InputError

IMAGE = _draw_phantom(240, np.ones(4), ["Mass"], np.random.default_rng(0))[0][:, 20:-20].astype(float)
IMAGE /= IMAGE.max()
IMAGE[:, :24] = 0  # Where some of the files have padding


def quantize(bits, image=IMAGE):
    return (image * (2**bits - 1)).round().astype(np.uint8 if bits == 8 else np.uint16)


STORED = quantize(12)
SIGNED = STORED.astype(np.int16)


def create_dicom(pixels=STORED, photometric="MONOCHROME2", bits=12, **tags):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.PatientName = uid.SecondaryCaptureImageStorage, "Private^Name"
    dataset.set_pixel_data(pixels, photometric, bits)
    dataset.update(tags)
    return dataset


def save_dicom(dataset, directory, syntax=None):
    dataset.file_meta.TransferSyntaxUID = syntax or dataset.file_meta.TransferSyntaxUID
    dcmwrite(directory / "IM0001", dataset, enforce_file_format=True)
    return directory / "IM0001"


def create_lookup_table(entries, bits=16, first=0, dtype="<u2"):
    item = Dataset()
    item.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    item.add_new("LUTData", "OW", np.round(entries).astype(dtype).tobytes())
    return [item]


def create_padded_dicom(pixels, limits, photometric="MONOCHROME2", bits=16, vr=None, **tags):
    pixels = pixels.copy()
    pixels[:, :20] = np.linspace(limits[0], limits[-1], 20)
    dataset = create_dicom(pixels, photometric, bits, **tags)
    for keyword, limit in zip(("PixelPaddingValue", "PixelPaddingRangeLimit"), limits, strict=False):
        dataset.add_new(keyword, vr or ("SS" if limit < 0 else "US"), limit % 2**16 if vr == "US" else limit)
    return dataset


def create_window_tags(center, width, **tags):
    return {"WindowCenter": center, "WindowWidth": width, **tags}


def create_rectangular_shutter(*coordinates):
    edges = "LeftVertical", "UpperHorizontal", "RightVertical", "LowerHorizontal"
    tags = {f"Shutter{edge}Edge": coordinate for edge, coordinate in zip(edges, coordinates, strict=True)}
    return tags | {"ShutterShape": "RECTANGULAR"}


RAMP, ROOT = np.linspace(0, 1, 4096), quantize(12, IMAGE**0.5)
LOGITS = np.log(IMAGE.clip(0.001, 0.999) / (1 - IMAGE.clip(0.001, 0.999)))
OPTIONAL_TAGS = """RescaleSlope RescaleIntercept WindowCenter WindowWidth VOILUTFunction VOILUTSequence
    NumberOfFrames PresentationLUTShape PixelAspectRatio PixelSpacing ImagerPixelSpacing PlanarConfiguration
    ViewPosition ViewCodeSequence BodyPartExamined PatientID BurnedInAnnotation PatientOrientation ShutterShape
    ModalityLUTSequence PresentationIntentType""".split()  # noqa: SIM905

ENCODINGS = {
    **{f"{bits} bits": create_dicom(quantize(bits), bits=bits) for bits in range(8, 17)},
    **{f"{bits} bits declared as 16": create_dicom(quantize(bits).astype(np.uint16), bits=16) for bits in range(8, 16)},
    "12 bits in the top of 16": create_dicom(STORED * 16, bits=16, BitsStored=12, HighBit=15),
    "RGB": create_dicom(np.dstack([quantize(8)] * 3), "RGB", 8),
    "signed": create_dicom(SIGNED - 2048),
    "signed, in part of its depth": create_dicom(SIGNED - 100, bits=16),
    "rescaled": create_dicom(RescaleSlope=0.5, RescaleIntercept=-1000),
    "rescaled downwards": create_dicom(
        4095 - STORED, RescaleSlope=-1, RescaleIntercept=4095, **create_window_tags(2048, 4096)
    ),
    "a slope of 0": create_dicom(RescaleSlope=0, RescaleIntercept=0),
    "an intercept alone": create_dicom(RescaleIntercept=-1000, **create_window_tags(1048, 4096)),
    "modality table": create_dicom(
        ROOT, ModalityLUTSequence=create_lookup_table(RAMP**2 * 9000), **create_window_tags(4500, 9000)
    ),
    "window": create_dicom(1000 + STORED // 4, **create_window_tags([1512, 100], [1024, 50])),
    "signed window": create_dicom(SIGNED - 2048, bits=16, **create_window_tags(0, 4096)),
    "rescaled window": create_dicom(RescaleSlope=2, RescaleIntercept=-1000, **create_window_tags(3095, 8190)),
    "exact window": create_dicom(
        RescaleSlope=0.0001, **create_window_tags(0.20475, 0.4095, VOILUTFunction="LINEAR_EXACT")
    ),
    "sigmoid window": create_dicom(
        (2000 + 250 * LOGITS).astype(np.uint16), **create_window_tags(2000, 1000, VOILUTFunction="SIGMOID")
    ),
    "the second window fits": create_dicom(**create_window_tags([9000, 2048], [100, 4096])),
    "window below the image": create_dicom(STORED * 4 + 12000, bits=16, **create_window_tags(3000, 2400)),
    "window over its dark end": create_dicom(STORED * 16, bits=16, **create_window_tags(2048, 4096)),
    "window above the image": create_dicom(**create_window_tags(30000, 4000)),
    "window far too wide": create_dicom(bits=16, **create_window_tags(32768, 65536)),
    "window of no width": create_dicom(**create_window_tags(0, 0)),
    "a width alone": create_dicom(WindowWidth=100),
    "VOI table": create_dicom(ROOT, VOILUTSequence=create_lookup_table(RAMP**2 * 65535)),
    "VOI table of 65,536": create_dicom(
        ROOT * 16, bits=16, VOILUTSequence=create_lookup_table(np.linspace(0, 1, 2**16) ** 2 * 65535)
    ),
    "narrow VOI table": create_dicom(ROOT, VOILUTSequence=create_lookup_table(RAMP**2 * 4095)),
    "VOI table wider than declared": create_dicom(ROOT, VOILUTSequence=create_lookup_table(RAMP**2 * 65535, 12)),
    "8-bit VOI table in words": create_dicom(ROOT, VOILUTSequence=create_lookup_table(RAMP**2 * 255, 8)),
    "8-bit VOI table in bytes": create_dicom(ROOT, VOILUTSequence=create_lookup_table(RAMP**2 * 255, 8, dtype="u1")),
    "signed VOI table": create_dicom(
        ROOT.astype(np.int16) - 2048, VOILUTSequence=create_lookup_table(RAMP**2 * 65535, first=-2048)
    ),
    "VOI table that misses": create_dicom(VOILUTSequence=create_lookup_table(RAMP * 65535, first=20000)),
    "padding": create_padded_dicom(SIGNED, [-32768]),
    "padding near the image": create_padded_dicom(SIGNED, [-300]),
    "padding written unsigned": create_padded_dicom(SIGNED, [-2000], vr="US"),
    "bright padding": create_padded_dicom(STORED, [5000], **create_window_tags(2048, 4096)),
    "a range of padding": create_padded_dicom(STORED, [4200, 6000]),
    "padding in MONOCHROME1": create_padded_dicom(4095 - SIGNED, [-2000], "MONOCHROME1"),
    "MONOCHROME1": create_dicom(4095 - STORED, "MONOCHROME1"),
    "MONOCHROME1 and INVERSE": create_dicom(4095 - STORED, "MONOCHROME1", PresentationLUTShape="INVERSE"),
    "MONOCHROME1 and IDENTITY": create_dicom(4095 - STORED, "MONOCHROME1", PresentationLUTShape="IDENTITY"),
    "INVERSE": create_dicom(4095 - STORED, PresentationLUTShape="INVERSE"),
    "inverted window": create_dicom(2023 - STORED // 4, "MONOCHROME1", **create_window_tags(1512, 1024)),
    **{
        f"empty {tag}": create_dicom(**(create_window_tags(2048, 4096, RescaleSlope=1) | {tag: None}))
        for tag in OPTIONAL_TAGS
    },
    "empty padding": create_padded_dicom(STORED, [0]),
    "square PixelSpacing overrules ImagerPixelSpacing": create_dicom(PixelSpacing=[1, 1], ImagerPixelSpacing=[1, 2]),
    "shutter of zeros": create_dicom(**create_rectangular_shutter(0, 0, 0, 0)),
    "shutter with swapped edges": create_dicom(**create_rectangular_shutter(150, 1, 50, 240)),
    "shutter beyond the image": create_dicom(**create_rectangular_shutter(-5, 0, 4000, 4000)),
    "shutters without coordinates": create_dicom(ShutterShape=["RECTANGULAR", "CIRCULAR", "POLYGONAL", "BITMAP"]),
    "nearly square pixels": create_dicom(PixelSpacing=[0.1394, 0.139], PixelAspectRatio=[0, 0]),
}
ENCODINGS["empty padding"].PixelPaddingValue = None


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_transforms(encoding, tmp_path):
    for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
        np.testing.assert_allclose(read_image(save_dicom(ENCODINGS[encoding], tmp_path, syntax)), IMAGE, atol=0.004)


@pytest.mark.parametrize(
    "tags", [{}, create_window_tags(2048, 4096), create_window_tags(40000, 100), {"RescaleIntercept": -1024}], ids=str
)
def test_saturated_marker_does_not_change_gray_levels(tags, tmp_path):
    marked = STORED.copy()
    marked[:20, :20] = 65535
    pixels = read_image(save_dicom(create_dicom(marked, bits=16, **tags), tmp_path))
    np.testing.assert_allclose(pixels, np.where(marked > 4095, 1, IMAGE), atol=0.002)


def test_valid_window_is_applied(tmp_path):
    pixels = read_image(save_dicom(create_dicom(**create_window_tags(1536, 2048)), tmp_path))
    np.testing.assert_allclose(pixels, (IMAGE * 2 - 0.25).clip(0, 1), atol=0.002)


@pytest.mark.parametrize("tags", [{}, create_window_tags(128, 256)], ids=str)
def test_dark_8_bit_image_is_not_rescaled(tags, tmp_path):
    dark = quantize(8) // 20
    assert np.array_equal(read_image(save_dicom(create_dicom(dark, bits=8, **tags), tmp_path)), dark / np.float32(255))


def test_saturated_spot_is_not_padding(tmp_path):
    pixels = read_image(save_dicom(create_padded_dicom(STORED, [4095], bits=12), tmp_path))
    assert (IMAGE == 1).any()
    np.testing.assert_allclose(pixels, IMAGE, atol=0.001)


@pytest.mark.parametrize("tag", ["PixelAspectRatio", "PixelSpacing", "ImagerPixelSpacing"])
@pytest.mark.parametrize("spacing", [(2, 1), (1, 2)])
def test_pixels_that_are_not_square(tag, spacing, tmp_path):
    rows, columns = 240 // spacing[0], 200 // spacing[1]
    squashed = STORED.reshape(rows, spacing[0], columns, spacing[1]).mean((1, 3)).astype(np.uint16)
    path = save_dicom(create_dicom(squashed, **{tag: list(spacing)}), tmp_path)
    assert read_file_frame(path).shape == read_square(path, 64).frame.shape == (rows, columns)
    assert np.abs(read_image(path) - IMAGE).mean() < 0.02


@pytest.mark.parametrize(
    "syntax", [uid.RLELossless, uid.JPEG2000Lossless, uid.DeflatedExplicitVRLittleEndian], ids=lambda s: s.keyword
)
def test_compressions(syntax, tmp_path):
    dataset = create_dicom()
    if syntax.is_compressed:
        dataset.compress(syntax)
    np.testing.assert_allclose(read_image(save_dicom(dataset, tmp_path, syntax)), IMAGE, atol=0.001)


def test_big_endian(tmp_path):
    dataset = create_dicom(ROOT.byteswap(), bits=16, VOILUTSequence=create_lookup_table(RAMP**2 * 65535, dtype=">u2"))
    np.testing.assert_allclose(read_image(save_dicom(dataset, tmp_path, uid.ExplicitVRBigEndian)), IMAGE, atol=0.001)


def compress_with_gdcm(syntax, directory):
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(save_dicom(create_dicom(), directory)))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
    if syntax == uid.JPEGExtended12Bit:
        (codec := gdcm.JPEGCodec()).SetLossless(False)
        change.SetUserCodec(codec)
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path := directory / "compressed.dcm"))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write() and dcmread(path).file_meta.TransferSyntaxUID == syntax
    return path


@pytest.mark.parametrize(
    "syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEGExtended12Bit], ids=lambda s: s.keyword
)
def test_12_bit_jpeg_syntaxes(syntax, tmp_path, capfd):
    path = compress_with_gdcm(syntax, tmp_path)
    capfd.readouterr()
    np.testing.assert_allclose(read_image(path), IMAGE, atol=0.002)
    assert not capfd.readouterr().err


def test_12_bit_jpeg_from_another_encoder(capfd):
    lossy = read_image(get_testdata_file("JPGExtended.dcm", download=False))
    same_scan = read_image(get_testdata_file("JPEG2000.dcm", download=False))
    assert np.corrcoef(lossy.ravel(), same_scan.ravel())[0, 1] > 0.9 and not capfd.readouterr().err


def test_damaged_12_bit_jpeg_error_names_file(tmp_path):
    dataset = dcmread(compress_with_gdcm(uid.JPEGExtended12Bit, tmp_path))
    stream = next(generate_frames(dataset.PixelData, number_of_frames=1))
    for damage in ({"PixelData": encapsulate([stream[:4000]])}, {"PixelData": encapsulate([stream]), "Rows": 100}):
        dataset.update(damage)
        with pytest.raises(InputError, match=r"IM0001.*cut short"):
            read_image(save_dicom(dataset, tmp_path))


def test_baseline_jpeg(tmp_path):
    Image.fromarray(quantize(8)).save(jpeg := io.BytesIO(), "JPEG", quality=100)
    dataset = create_dicom(quantize(8), bits=8, PixelData=encapsulate([jpeg.getvalue()]))
    np.testing.assert_allclose(read_image(save_dicom(dataset, tmp_path, uid.JPEGBaseline8Bit)), IMAGE, atol=0.015)


@pytest.mark.parametrize("implicit", [True, False])
def test_no_preamble_and_no_file_header(implicit, tmp_path):
    del (dataset := create_dicom()).file_meta
    dataset.save_as(path := tmp_path / "bare", implicit_vr=implicit, little_endian=True)
    assert b"DICM" not in path.read_bytes()[:200] and read_file_frame(path).shape == IMAGE.shape
    np.testing.assert_allclose(read_image(path), IMAGE, atol=0.001)


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"NumberOfFrames": 500}, "several frames"),
        ({"Rows": 60000, "Columns": 60000}, "over the limit"),
        ({"PixelAspectRatio": [500, 1]}, "8 times as long"),
    ],
)
def test_limits_are_read_from_the_header(tags, cause, tmp_path):
    with pytest.raises(InputError, match=f"IM0001.*{cause}"):
        read_image(save_dicom(create_dicom(**tags), tmp_path))


def test_truncated_file_error_names_file(tmp_path):
    path = save_dicom(create_dicom(), tmp_path)
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(InputError, match="IM0001"):
        read_image(path)


def test_header_is_the_same_from_file_and_cache(tmp_path):
    tags = {"Modality": "DX", "ViewPosition": "PA", "BodyPartExamined": "THORAX", "BurnedInAnnotation": "YES"}
    tags |= {"PatientID": "P17", "PresentationIntentType": "FOR PROCESSING", "PatientOrientation": ["R", "F"]}
    paths = [save_dicom(create_dicom(**tags), tmp_path)]
    headers = [*read_headers(paths), read_square(paths[0], 64).header, *cache_images(paths, 64).headers]
    headers.append(next(read_cached_images(paths, 64)).header)
    assert set(headers) == {Header("radiograph", "frontal", "chest", hash_patient("p17"), True, "PA", True)}
    assert {header.frame for header in headers} == {FileFrame(240, 200, is_mirrored=True)}


ORIENTATIONS = {
    "LF": lambda array: array,
    "RF": np.fliplr,
    "LH": np.flipud,
    "RH": lambda array: np.rot90(array, 2),
    "FR": np.rot90,
    "HL": lambda array: np.rot90(array, -1),
    "FL": np.transpose,
    "HR": lambda array: np.rot90(array, 2).T,
}


@pytest.mark.parametrize("directions", ORIENTATIONS)
@pytest.mark.parametrize("row_step", [1, 2])
def test_image_is_read_in_standard_orientation(directions, row_step, tmp_path):
    marked = STORED.copy()
    marked[20:60, 30:50] = 4095
    stored = np.ascontiguousarray(ORIENTATIONS[directions](marked)[::row_step])
    dataset = create_dicom(stored, PatientOrientation=list(directions), PixelSpacing=[row_step, 1])
    path = save_dicom(dataset, tmp_path)
    assert np.abs(read_image(path) - marked / 4095).mean() < (1e-6 if row_step == 1 else 0.025)

    box = [30 / 200, 20 / 240, 50 / 200, 60 / 240]
    left, top, right, bottom = file_box = np.round(read_square(path, 64).frame.to_file_box(box)).astype(int)
    assert (stored[top:bottom, left:right] == 4095).sum() == 800 / row_step
    assert read_file_frame(path).to_standard_box(file_box) == pytest.approx(box)


ROWS, COLUMNS = np.mgrid[1:241, 1:201]
CIRCLE = {"ShutterShape": "CIRCULAR", "CenterOfCircularShutter": [125, 105], "RadiusOfCircularShutter": 90}
CIRCLE_DEPTH = 90 - np.hypot(ROWS - 125, COLUMNS - 105)
RECTANGLE_DEPTH = np.min([COLUMNS - 31, ROWS - 11, 180 - COLUMNS, 200 - ROWS], axis=0) + 0.5
SHUTTERS = {  # The tags, each pixel's distance inside the aperture, and the tolerance in pixels
    "rectangle": (create_rectangular_shutter(31, 11, 180, 200), RECTANGLE_DEPTH, 0),
    "circle": (CIRCLE, CIRCLE_DEPTH, 1),
    "polygon": (
        {"ShutterShape": "POLYGONAL", "VerticesOfThePolygonalShutter": [1, 1, 1, 200, 240, 200, 240, 121]},
        COLUMNS - 1 - (ROWS - 1) * 120 / 239,
        1,
    ),
    "rectangle and circle": (
        create_rectangular_shutter(31, 11, 180, 200) | CIRCLE | {"ShutterShape": ["RECTANGULAR", "CIRCULAR"]},
        np.minimum(RECTANGLE_DEPTH, CIRCLE_DEPTH),
        1,
    ),
}


@pytest.mark.parametrize("shutter", SHUTTERS)
@pytest.mark.parametrize("photometric", ["MONOCHROME2", "MONOCHROME1"])
def test_shuttered_area_is_black_and_does_not_change_gray_levels(shutter, photometric, tmp_path):
    tags, depth, tolerance = SHUTTERS[shutter]
    is_inside, is_outside = depth > tolerance, depth < -tolerance
    stored = np.where(is_outside, 60000, STORED if photometric == "MONOCHROME2" else 4095 - STORED).astype(np.uint16)
    pixels = read_image(save_dicom(create_dicom(stored, photometric, bits=16, **tags), tmp_path))
    np.testing.assert_allclose(pixels[is_inside], IMAGE[is_inside], atol=0.001)
    assert not pixels[is_outside].any()


@pytest.mark.parametrize(("stream_bits", "declared_bits"), [(14, 12), (16, 12), (11, 12), (12, 16)])
def test_jpeg_2000_bit_depth_overrules_bits_stored(stream_bits, declared_bits, tmp_path):
    stream = openjpeg.encode(quantize(stream_bits), bits_stored=stream_bits)
    dataset = create_dicom(bits=declared_bits, PixelData=encapsulate([stream]))
    np.testing.assert_allclose(read_image(save_dicom(dataset, tmp_path, uid.JPEG2000Lossless)), IMAGE, atol=0.001)


@pytest.mark.parametrize("syntax", [uid.JPEGLosslessSV1, uid.JPEGLSLossless], ids=lambda syntax: syntax.keyword)
def test_jpeg_stream_deeper_than_bits_stored(syntax, tmp_path):
    dataset = dcmread(compress_with_gdcm(syntax, tmp_path))
    dataset.BitsStored, dataset.HighBit = 10, 9
    np.testing.assert_allclose(read_image(save_dicom(dataset, tmp_path)), IMAGE, atol=0.001)


def test_dataset_and_file_object_read_like_path(tmp_path):
    dataset = create_dicom(STORED * 16, bits=16, BitsStored=12, HighBit=15, RescaleSlope=0, PatientID="P17")
    path = save_dicom(dataset, tmp_path)
    expected, original = read_square(path, 64), copy.deepcopy(dataset)
    without_file_meta = copy.deepcopy(dataset)
    del without_file_meta.file_meta
    with path.open("rb") as file:
        for source in (dataset, dcmread(path), dcmread(path, defer_size=100), without_file_meta, file):
            image = read_square(source, 64)
            assert (image.digest, image.header, image.frame) == (expected.digest, expected.header, expected.frame)
    assert dataset == original
    with pytest.raises(InputError, match="holds no image"):
        read_image(dcmread(path, stop_before_pixels=True))


@pytest.mark.parametrize("first_import", ["sys", "dl"])
def test_directory_named_dl_does_not_break_decoding(first_import, tmp_path):
    compress_with_gdcm(uid.JPEGLosslessSV1, tmp_path)
    (tmp_path / "dl").mkdir()
    program = f"""
import {first_import}, pathlib
from xprotonet_nb.data.files import find_image_files
from xprotonet_nb.data.images import read_image
assert [read_image(path).shape for path in find_image_files(pathlib.Path())] == [(240, 200)] * 2
import dl
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_decoding_modules_defer_slow_imports():
    modules = ", ".join(f"xprotonet_nb.data.{name}" for name in ("images", "files", "cache", "duplicates"))
    program = f"import sys, {modules}; sys.exit(sorted({{'torch', 'scipy', 'pydicom'}} & set(sys.modules)) or 0)"
    subprocess.run([sys.executable, "-c", program], check=True)
