"""A data set and a network small enough to train in seconds."""

import cv2
import nibabel
import numpy as np

from tests.helpers import encoded, put

TINY = [
    "network.backbone=test_resnet",
    "network.weights=random",
    "network.size=64",
    "network.width=32",
    "schedule.batch_size=16",
    "schedule.learning_rate=0.01",
    "schedule.bfloat16=false",
    "augmentation.paste_lesion=0.05",
    "augmentation.paint_out=0.05",
    "augmentation.scanner_effects=0.1",
]
CLASSES = ("dark", "light", "notumor")


def toy(label, seed):
    """A mottled disc in a bright, wavy ring, with a dark spot, a light one or none; and the spot's box."""
    rng = np.random.default_rng((seed, CLASSES.index(label)))
    y, x = np.indices((96, 96)) / 95
    radius = np.hypot(x - 0.5, y - 0.5) * (1.04 + 0.05 * cv2.resize(rng.normal(size=(8, 8)), (96, 96)))
    mottle = cv2.resize(rng.normal(0, 14, (24, 24)), (96, 96))
    image = np.where(radius < 0.44, 120 + mottle, np.where(radius < 0.47, 250, 0))
    cx, cy = rng.uniform(0.32, 0.68, 2)
    if label != "notumor":
        image[np.hypot(x - cx, y - cy) < 0.14] = 250 if label == "light" else 10
    return image.astype(np.uint8), (cx - 0.14, cy - 0.14, cx + 0.14, cy + 0.14)


def write_classes(folder, count=48):
    """Class folders, and a manifest of the same files with groups and boxes."""
    lines = ["path,label,group,x0,y0,x1,y1"]
    for label in CLASSES:
        for seed in range(count):
            image, box = toy(label, seed)
            put(folder / label / f"{seed}.png", encoded(image))
            cells = [""] * 4 if label == "notumor" else [f"{value:.3f}" for value in box]
            lines.append(",".join([f"{label}/{seed}.png", label, f"{label}{seed // 2}", *cells]))
    put(folder / "boxes.csv", "\n".join(lines).encode())
    return folder


def toy_head(seed, sequence, has_lesion):
    """Ten slices of a toy, 2 x 2 x 6 mm a voxel, and a mask of the light ball in them. T2 has a darker ring."""
    rng = np.random.default_rng((seed, 9))
    voxels = np.stack([toy("notumor", 1000 + 10 * seed + index)[0] for index in range(10)], axis=2)
    if sequence == "t2":
        voxels[voxels == 250] = 60
        voxels[46:50, 30:34] = 250  # holds the window where the ring would
        voxels[46:50, 62:66] = 250
    centre = (*rng.uniform(36, 60, 2), rng.uniform(3, 6))
    offsets_mm = (np.indices(voxels.shape).T - centre) * (2, 2, 6)
    mask = (rng.uniform(18, 24) > np.linalg.norm(offsets_mm, axis=3).T) & has_lesion
    voxels[mask] = 250
    return voxels, mask.astype(np.uint8)


def write_nifti(path, voxels, spacing_mm=(2, 2, 6)):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, np.diag([-spacing_mm[0], -spacing_mm[1], spacing_mm[2], 1.0]))
    image.header.set_xyzt_units("mm")
    nibabel.save(image, path)
    return path


def write_heads(folder, count=24):
    """A manifest of toy heads from three sites, half with a lesion, and two stacks of stripes to reject."""
    lines = ["path,mask,label,group,site,sequence,fold"]
    for seed in range(count):
        has_lesion, site = seed % 2 == 0, ("north", "south", "east")[seed % 3]
        for sequence in ("flair", "t2"):
            voxels, mask = toy_head(seed, sequence, has_lesion)
            write_nifti(folder / f"{seed}-{sequence}.nii", voxels)
            cells = [write_nifti(folder / f"{seed}-mask.nii", mask).name, "light"] if has_lesion else ["", "notumor"]
            lines.append(",".join([f"{seed}-{sequence}.nii", *cells, f"head{seed}", site, sequence, "1"]))
    for seed in range(2):
        write_nifti(folder / f"limb{seed}.nii", (np.indices((96, 96, 6))[seed] % 16 * 15).astype(np.uint8))
        lines.append(f"limb{seed}.nii,,rejected,limb{seed},limbs,other,1")
    return put(folder / "heads.csv", "\n".join(lines).encode())
