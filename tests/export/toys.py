"""A data set and a network small enough to train in seconds."""

import cv2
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
