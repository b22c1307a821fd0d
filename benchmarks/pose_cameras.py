"""Two fixed cameras that film a skeleton, and the HOG descriptor of each picture.

The figure is made of shaded capsules. Its left and right limbs look alike, nearer limbs hide
farther ones, and the viewing angle changes as it crosses the room.
"""

import numpy as np
from skimage.feature import hog

CAMERAS = {"camera1": (4.5, 2.0, 4.5), "camera2": (-4.5, 2.0, 4.5)}  # metres, with y up
AIM = (0.0, 1.0, 0.5)
HEIGHT, WIDTH, CELL = 96, 72, 24  # pixels
ORIENTATIONS = 9
MARGIN = 1.15  # the window's height over the figure's
SENSOR_NOISE = 0.02  # of white
RADII = {  # metres, by the end of a bone's name
    "back": 0.12,
    "thorax": 0.12,
    "head": 0.09,
    "hipjoint": 0.08,
    "femur": 0.07,
    "tibia": 0.05,
    "neck": 0.05,
    "clavicle": 0.05,
    "humerus": 0.045,
}
THIN = 0.035


def project(joints: np.ndarray, camera: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    """A pinhole camera's (down, right) coordinates of (joints, 3), and their depths."""
    ahead = np.subtract(AIM, camera)
    right = np.cross(ahead, (0, 1, 0))
    axes = np.array([np.cross(ahead, right), right, ahead])
    seen = (joints - camera) @ (axes / np.linalg.norm(axes, axis=1, keepdims=True)).T
    return seen[:, :2] / seen[:, 2:], seen[:, 2]


def picture(
    joints: np.ndarray, parents: np.ndarray, names: np.ndarray, camera: tuple[float, ...]
) -> np.ndarray:
    """(HEIGHT, WIDTH) greys, cut out around the figure's bounding box as a detector would."""
    points, depths = project(joints, camera)
    low, high = points.min(0), points.max(0)
    zoom = HEIGHT / (MARGIN * (high - low)[0])
    points = (points - (low + high) / 2) * zoom + (HEIGHT / 2, WIDTH / 2)
    points = points @ (1, 1j)
    pixels = np.arange(HEIGHT)[:, None] + 1j * np.arange(WIDTH)
    image = np.zeros((HEIGHT, WIDTH))
    for bone in np.argsort(-(depths + depths[parents])):
        if parents[bone] < 0:
            continue
        metres = next((r for end, r in RADII.items() if names[bone].endswith(end)), THIN)
        radius = metres * zoom / depths[bone]
        offset, along = pixels - points[bone], points[parents[bone]] - points[bone]
        distance = np.abs(offset - (offset / along).real.clip(0, 1) * along)
        shade = 0.4 + 0.6 * np.sqrt((1 - (distance / radius) ** 2).clip(0))
        image += (radius - distance + 0.5).clip(0, 1) * (shade - image)
    return image


def descriptor(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """4 × 3 cells by 9 orientations, normalised as one block: 108 numbers."""
    noisy = image + rng.normal(0, SENSOR_NOISE, image.shape)
    return hog(noisy, ORIENTATIONS, (CELL, CELL), (HEIGHT // CELL, WIDTH // CELL))
