"""The default pictures. pictures/CREDITS.md has the source and terms of each."""

from importlib.resources import files
from typing import Any

from bitkiln.inputs.media.files import MediaFile

NAME = "scikit-image's sample pictures"
CREDIT = (
    "The pictures are CC0 or have no known copyright, and are by Stefan van der Walt, Rachel "
    "Michetti, SpaceX, NASA, Lav Varshney, the Brooklyn Museum and Andreas Preuss."
)

# The descriptions are model-written.
_MEASURE = {
    "chelsea.jpg": "A close-up of a tabby cat with green eyes and a pink nose. Its fur is brown "
    "with dark stripes, it has long white whiskers, and it is looking just past the camera.",
    "coffee.jpg": "A cup of espresso stands on a red saucer on a wooden table. The cup is white "
    "inside, the coffee has a light brown foam, and a small metal spoon lies beside it.",
    "rocket.jpg": "A white rocket stands on its launch pad at dusk, between tall steel towers. "
    "The sky is deep blue, and several bright lamps shine on the ground around it.",
    "astronaut.jpg": "A smiling woman in an orange space suit poses for a portrait with her "
    "helmet. Behind her are an American flag on the left and a model of the space shuttle.",
    "camera.jpg": "A black and white photograph of a man in a dark coat who looks through a "
    "camera on a tripod. He is standing on a lawn, with a few buildings in the distance.",
    "coins.jpg": "Old coins lie in four rows of six on a dark background. They differ in size, "
    "and some of them show a head. The photograph is in black and white.",
    "clock_motion.jpg": "A round white clock hangs on a plain grey wall. The picture is so "
    "blurred by movement that the hands and the numbers cannot be read.",
    "horse.jpg": "The black silhouette of a horse on a white background. It is standing still "
    "and facing right, with its head raised and its long tail hanging down.",
}
_CALIBRATION = (
    *("hubble_deep_field.jpg", "retina.jpg", "ihc.jpg", "cell.jpg"),
    *("brick.jpg", "grass.jpg", "gravel.jpg", "text.jpg"),
)


def default_pictures(part: str) -> list[MediaFile]:
    """`part` is `calibration` or `measure`. The two share no picture."""
    folder = files("bitkiln.inputs.media") / "pictures"
    return [
        MediaFile(name, "pictures", (folder / name).read_bytes(), _MEASURE.get(name, ""))
        for name in (_MEASURE if part == "measure" else _CALIBRATION)
    ]


def crops(picture: Any, count: int) -> list[Any]:
    """The whole picture, then half-size crops of its middle and corners: `count` in all."""
    width, height = picture.width // 2, picture.height // 2
    corners = [(width // 2, height // 2), (0, 0), (width, height), (width, 0), (0, height)]
    return [picture, *(picture.crop((x, y, x + width, y + height)) for x, y in corners)][:count]
