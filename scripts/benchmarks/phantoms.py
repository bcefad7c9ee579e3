"""Generates CT-like volumes in KiTS19's layout: two kidneys, a tumour in one, and a bone.

    python scripts/benchmarks/phantoms.py FOLDER COUNT

They check that the U-Net learns. They are far easier than real scans.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np

# In Hounsfield units.
AIR, TISSUE, KIDNEY, TUMOUR, BONE, NOISE = -1000, 10, 170, 90, 500, 25


def write_cases(folder: Path, count: int, side: float = 80, seed: int = 0) -> Path:
    """Each is about `side` millimetres across, with a size and a spacing of its own."""
    for number in range(count):
        random = np.random.default_rng([seed, number])
        spacing = np.array([random.uniform(1.2, 2.0), *[random.uniform(0.9, 1.3)] * 2])
        shape = (side * random.uniform(0.9, 1.1, 3) / spacing).astype(int)
        affine = np.eye(4)
        affine[:3, :3] = -np.diag(spacing)[::-1]  # KiTS19's axes
        (case := folder / f"case_{number:05d}").mkdir(parents=True)
        for name, values in zip(("imaging", "segmentation"), _body(shape, random), strict=True):
            nibabel.save(nibabel.Nifti1Image(values, affine), case / f"{name}.nii.gz")
    return folder


def _body(shape: np.ndarray, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, n) for n in shape), indexing="ij"), -1)

    def ellipsoid(centre: object, radii: object) -> np.ndarray:
        return (((places - centre) / radii) ** 2).sum(-1) < 1

    labels = np.zeros(shape, np.uint8)
    centres = [random.uniform(-0.12, 0.12, 3) + np.array([0, 0, x]) for x in (-0.45, 0.45)]
    for centre in centres:
        labels[ellipsoid(centre, random.uniform(0.85, 1.15, 3) * (0.55, 0.35, 0.28))] = 1
    centre = random.choice(centres) + random.uniform(-1, 1, 3) * (0.4, 0.25, 0.1)
    labels[ellipsoid(centre, random.uniform(0.2, 0.3, 3))] = 2
    image = np.where(ellipsoid(0, (9, 1, 1.05)), np.array([TISSUE, KIDNEY, TUMOUR])[labels], AIR)
    image[ellipsoid((0, 0.7, 0), (9, 0.15, 0.15))] = BONE
    return random.normal(image, NOISE).astype(np.int16), labels


if __name__ == "__main__":
    write_cases(Path(sys.argv[1]), int(sys.argv[2]))
