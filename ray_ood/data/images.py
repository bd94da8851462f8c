"""Decodes stored image files into the arrays that models take."""

import io

import numpy as np
from PIL import Image, ImageOps

# What Pillow raises for a file that is cut short, corrupt, or no image at all.
DECODING_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def open_image(content: bytes) -> Image.Image:
    """The whole image in RGB, turned as its EXIF says."""
    image = Image.open(io.BytesIO(content))
    ImageOps.exif_transpose(image, in_place=True)
    return image.convert("RGB")


def decode(
    content: bytes, resize: tuple[int, int], crop: tuple[int, ...], draws: np.ndarray | None
) -> np.ndarray:
    """Resize, then crop the centre; or, given three uniform draws, crop anywhere and mirror."""
    (height, width), (crop_height, crop_width) = resize, crop
    pixels = np.asarray(open_image(content).resize((width, height), Image.Resampling.BILINEAR))
    top, left = (height - crop_height) // 2, (width - crop_width) // 2
    if draws is not None:
        top = int(draws[0] * (height - crop_height + 1))
        left = int(draws[1] * (width - crop_width + 1))
        if draws[2] < 0.5:
            pixels = pixels[:, ::-1]
    return pixels[top : top + crop_height, left : left + crop_width].transpose(2, 0, 1)
