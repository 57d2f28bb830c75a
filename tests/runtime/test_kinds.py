"""Which DICOM series and volumes are anatomical MR of a head, by their tags and names."""

import json

import pytest
from pydicom import uid

from bt_runtime.scans import find_masks, find_series
from tests.helpers import deep, dicom_bytes, enhanced, head, item, mr_slice, put, save, volume, write_datasets

PIXELS = deep(head(size=32))
PRIVATE = {
    "siemens_b": (0x0019, "SIEMENS MR HEADER", 0x0C, "IS"),
    "ge_sequence": (0x0019, "GEMS_ACQU_01", 0x9C, "LO"),
    "ge_component": (0x0043, "GEMS_PARM_01", 0x2F, "SS"),
    "ge_b": (0x0043, "GEMS_PARM_01", 0x39, "IS"),
    "uih_b": (0x0065, "Image Private Header", 0x09, "FD"),
    "philips_b": (0x2001, "Philips Imaging DD 001", 0x03, "FL"),
    "philips_technique": (0x2001, "PHILIPS IMAGING DD 001", 0x20, "LO"),
    "strangers_b": (0x0019, "SOMEONE ELSE", 0x0C, "IS"),
}


def tagged(index=0, syntax=uid.ExplicitVRLittleEndian, **tags):
    dataset = mr_slice(PIXELS, index, syntax, **{name: tags[name] for name in tags.keys() - PRIVATE})
    for name in tags.keys() & PRIVATE:
        group, creator, element, vr = PRIVATE[name]
        dataset.private_block(group, creator, create=True).add_new(element, vr, tags[name])
    return dataset


def typed(words, **tags):
    return {"ImageType": ["DERIVED", "PRIMARY", *words.split("\\")], **tags}


def described(text, **tags):
    return {"SeriesDescription": text, **tags}


def only_series(folder, tags, syntax=uid.ExplicitVRLittleEndian):
    (series,) = find_series([write_datasets(folder, [tagged(index, syntax, **tags) for index in range(3)])])
    assert len(series.frames) == 3
    return series


NOT_ANATOMICAL = {
    "projection": [
        *map(typed, ("MIP_TRA", "M\\MNIP", "MinIP", "REFORMATTED\\MIN IP", "PJN", "ANGIO\\MAX_IP")),
        *map(typed, ("PROJECTION IMAGE\\M\\FFE", "PROJECTION IMAGE\\CSA MIP THIN")),
        typed("PROJECTION IMAGE", Manufacturer="SIEMENS", SeriesDescription="t1_mpr_tra"),
        *map(described, ("t1_mpr_tra_MIP_COR", "mIP_Images(SW)")),
    ],
    "diffusion": [
        *map(typed, ("DIFFUSION\\TRACEW", "ADC\\ADC", "EADC", "FA")),
        *map(described, ("Ax DWI b1000", "dADC", "resolve_4scan_trace_tra_TRACEW")),
        {"DiffusionBValue": 1000},
        {"siemens_b": 800},
        {"philips_b": 1000},
        {"uih_b": 1000},
        {"ge_b": [1_000_001_000, 8, 0, 0]},
        {"SequenceName": "*ep_b0"},
        {"SequenceName": "*re_b1000t"},
        {"philips_technique": "DwiSE"},
        {"AcquisitionContrast": "DIFFUSION"},
    ],
    "perfusion": [
        *map(typed, ("ASL\\PERFUSION_ASL", "RELCBV", "TTP")),
        described("3D pCASL"),
        {"ge_sequence": "3dasl"},
        {"ArterialSpinLabelingContrast": "PULSED"},
    ],
    "echo-planar": [
        {"ScanningSequence": ["EP", "GR"]},
        {"EchoPlanarPulseSequence": "YES"},
        {"PulseSequenceName": "*epfid2d1_64"},
        {"ge_sequence": "epiRT"},
        {"philips_technique": "FEEPI"},
    ],
    "functional": [typed("FMRI\\NONE"), described("rs-fMRI")],
    "dynamic": [{"NumberOfTemporalPositions": 60}],
    "parameter map": [*map(typed, ("T1 MAP", "T2_STAR MAP", "T1\\QUANTITY")), described("T2map_anatomical")],
    "field map": [typed("FIELD_MAP"), described("gre_field_mapping"), {"SequenceName": "*fm2d2r"}],
    "subtraction": [typed("M\\SUB"), typed("T1\\SUBTRACTION"), described("t1_vibe_tra_SUB")],
    "phase": [typed("PHASE MAP\\P\\FFE"), {"ComplexImageComponent": "PHASE"}, {"ge_component": 1}],
    "real part": [typed("R_FFE\\R\\FFE"), {"ge_component": 2}],
    "imaginary": [typed("I"), {"ComplexImageComponent": "IMAGINARY"}, {"ge_component": 3}],
    "fat image": [typed("DIXON\\FAT")],
    "localiser": [*map(described, ("localizer", "AAHead_Scout_MPR_sag", "3-pl Loc", "SURVEY"))],
    "mosaic": [typed("M\\MOSAIC"), typed("VFRAME")],
}
ANATOMICAL = [
    *map(typed, ("PROJECTION IMAGE\\CSA MPR", "REFORMATTED\\AVERAGE", "MPR", "M_FFE\\M\\FFE", "T2\\NONE")),
    *map(typed, ("DIXON\\WATER", "W\\W\\DERIVED", "M\\IN_PHASE", "M\\UNI", "R_IR\\R\\IR", "SYNTHETIC\\T1W")),
    typed("PROJECTION IMAGE\\M\\FFE", Manufacturer="Philips", SeriesDescription="MPR cor"),
    typed("R\\ND", SequenceName="*tir2d1_7"),
    {"ComplexImageComponent": "REAL", "InversionRecovery": "YES"},
    {"ge_component": 2, "InversionTime": 400},
    *map(described, ("T1 post DWI", "Ax FLAIR before perfusion", "anatomy for fMRI", "MPRAGE stereotactic localizer")),
    *map(described, ("Ax post DSC", "T1 FA 15", "Sub-01", "diffuse glioma", "T1 brain mapping", "Haslam", "3D no MIP")),
    described("EPI FLAIR", ScanningSequence=["EP", "IR"]),
    described("Ax T2", ProtocolName="BRAIN DTI + fMRI"),
    {"DiffusionBValue": 0, "philips_b": 0, "philips_technique": "T1TFE", "NumberOfTemporalPositions": 1},
    {"ge_b": [0, 8, 0, 0], "ge_component": 0, "ge_sequence": "efgre3d"},
    {"strangers_b": 1000},
    {"NumberOfTemporalPositions": 6},
]


@pytest.mark.parametrize(("said", "tags"), [(said, tags) for said, ways in NOT_ANATOMICAL.items() for tags in ways])
def test_what_is_not_anatomical_is_one_rejected_series(tmp_path, said, tags):
    for syntax in (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian):
        refusal = only_series(tmp_path / syntax, tags, syntax).refusal
        assert (refusal.kind, refusal.code) == ("rejected", "not_anatomical")
        assert said in refusal.reason


@pytest.mark.parametrize("tags", ANATOMICAL, ids=str)
def test_look_alikes_are_answered(tmp_path, tags):
    assert only_series(tmp_path, tags).refusal is None


def test_slices_without_weighting_go_with_their_diffusion_series(classifier, tmp_path):
    datasets = [
        tagged(index, SOPInstanceUID=f"1.2.{b}.{index}", DiffusionBValue=b) for b in (0, 900) for index in (0, 1)
    ]
    (result,) = classifier.predict_many(write_datasets(tmp_path, datasets))
    assert (result.status, result.reason_codes, len(result.slices)) == ("rejected", ("not_anatomical",), 4)


def test_phase_images_leave_their_magnitudes_answered(tmp_path):
    datasets = [tagged(index, SOPInstanceUID=f"1.2.{ord(c)}.{index}", **typed(c)) for c in "MP" for index in (0, 1)]
    magnitude, phase = find_series([write_datasets(tmp_path, datasets)])
    assert (magnitude.refusal, len(magnitude.frames), phase.refusal.kind) == (None, 2, "rejected")


@pytest.mark.parametrize(
    ("group", "code"),
    [
        ({"MRDiffusionSequence": [item(DiffusionBValue=1000)]}, "not_anatomical"),
        ({"MRImageFrameTypeSequence": [item(FrameType=["DERIVED", "PRIMARY", "T1", "MAX_IP"])]}, "not_anatomical"),
        ({"FrameAnatomySequence": [item(AnatomicRegionSequence=[item(CodeMeaning="Knee")])]}, "not_head"),
    ],
)
@pytest.mark.parametrize("where", ["SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"])
def test_the_groups_of_an_enhanced_file_count(tmp_path, group, code, where):
    dataset = enhanced([PIXELS] * 3, [0, 4, 8])
    for groups in dataset[where]:
        groups.update(group)
    (series,) = find_series([write_datasets(tmp_path, [dataset])])
    assert series.refusal.code == code


def test_a_reason_quotes_no_description(classifier, tmp_path):
    result = classifier.predict(write_datasets(tmp_path, [tagged(**described("DWI of Secret Person"))]))
    assert result.status == "rejected"
    assert "secret" not in json.dumps(result.to_dict()).lower()


def region(meaning, code="", scheme="SCT", character_set="ISO_IR 192"):
    coded = item(CodeValue=code, CodingSchemeDesignator=scheme, CodeMeaning=meaning)
    return {"SpecificCharacterSet": character_set, "AnatomicRegionSequence": [coded]}


@pytest.mark.parametrize(
    "tags",
    [
        *({"BodyPartExamined": part} for part in ("HEADNECK", "KOPF HALS", "FACE", "TUMOR", "PHANTOM", "WHOLE BRAIN")),
        *map(
            region, ("頭部", "頭頸部", "Tête et cou", "Головной мозг", "Εγκέφαλος", "Aivot", "Cisterna magna", "乳突")
        ),
        region("頭頸部", character_set=["", "ISO 2022 IR 87"]),
        region("Aivot", "12738006") | {"BodyPartExamined": "NECK"},
        region("Silmä", "81745001"),
    ],
    ids=str,
)
def test_the_head_and_unknown_words_pass(tmp_path, tags):
    assert only_series(tmp_path, tags).refusal is None


@pytest.mark.parametrize(
    "tags",
    [
        *({"BodyPartExamined": part} for part in ("LSPINE", "NECK", "EXTREMITY", "ABDOMENPELVIS", "HWS", "KNIE")),
        *map(region, ("Head of femur", "Femoral head", "膝関節", "무릎", "Колено")),
        region("Épaule", character_set="ISO_IR 100"),
        region("腰椎", character_set=["", "ISO 2022 IR 87"]),
        region("盆腔", character_set="GB18030"),
        region("Polvi", "72696002"),
        region("Eturauhanen", "T-92000", "SRT"),
    ],
    ids=str,
)
def test_another_part_of_the_body_is_rejected(tmp_path, tags):
    assert only_series(tmp_path, tags).refusal.code == "not_head"


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("sub-01_dir-AP_dwi.nii.gz", "diffusion"),
        ("sub-01_task-rest_bold.nii", "functional"),
        ("sub-01_asl.nii", "perfusion"),
        ("sub-01_acq-T1_fieldmap.nii", "field map"),
        ("sub-01_part-phase_T1w.nii", "phase"),
        ("sub-01_T1map.mgz", "parameter map"),
        ("case7_ADC.hdr", "diffusion"),
        ("sub-01_T1w_seg.nii.gz", "mask"),
        ("BraTS-GLI-00001-000-seg.nii.gz", "mask"),
        ("t1_brain_mask.mgz", "mask"),
        ("t1_masked.nii", None),
        ("sub-01_part-mag_T1w.nii", None),
        ("sub-bold_acq-dwi_FLAIR.nii", None),
        ("T1_post_DWI.nii", None),
        ("patient_FA.nii", None),
    ],
)
def test_a_volume_goes_by_the_suffix_of_its_name(tmp_path, name, said):
    (series,) = find_series([save(volume([PIXELS] * 3), tmp_path / name).parent])
    if said:
        assert (series.refusal.kind, said in series.refusal.reason) == ("rejected", True)
    else:
        assert series.refusal is None


def test_a_mask_is_read_only_when_one_is_asked_for(classifier, tmp_path):
    path = save(volume([PIXELS] * 3), tmp_path / "sub-01_seg.nii")
    assert classifier.predict(path).reason_codes == ("not_anatomical",)
    assert next(find_masks(path)).read().voxels.shape == (32, 32, 3)


def test_a_map_in_a_colour_palette_is_rejected_and_no_error(tmp_path):
    dataset = tagged(**typed("CBF"), PhotometricInterpretation="PALETTE COLOR")
    (series,) = find_series([put(tmp_path / "a.dcm", dicom_bytes(dataset))])
    assert series.refusal.kind == "rejected"
