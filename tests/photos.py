"""Photos that scikit-image ships, and the ImageNet classes that they show."""

from pathlib import Path

import skimage.data

FOLDER = Path(skimage.data.__file__).parent
NAMES = ("chelsea.png", "coffee.png", "astronaut.png", "rocket.jpg", "motorcycle_left.png")
CAT = FOLDER / "chelsea.png"
CAT_CLASSES = range(281, 286)
