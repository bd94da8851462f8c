"""Decodes stored image files into the arrays that models take."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageOps

from ray_ood import limits
from ray_ood.data.pixels import Colour
from ray_ood.data.preprocessing import Fit

# Pillow knows more, but hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "AVIF", "PPM", "JPEG2000")
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(ValueError):
    """The fault is in a file's content. An error of the disk or the store is never one of these."""


class UnsupportedImage(BadImage):
    """A sound file that a model cannot read whole. The message ends with what to do."""


def too_many_pixels() -> UnsupportedImage:
    return UnsupportedImage(
        f"it has more than {limits.PIXELS:,} pixels, which is the limit. Shrink it"
    )


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    """Wraps work on bytes in memory. A decoder may raise any type of error for a corrupt file."""
    try:
        yield
    except (BadImage, MemoryError, ImportError):
        raise
    except Image.DecompressionBombError as error:
        raise too_many_pixels() from error
    except Exception as error:
        raise BadImage("it is cut short, or not an image") from error


def identify(content: bytes) -> Image.Image:
    """Read a file's header alone."""
    # `limits.PIXELS` takes the place of the first warning. The second is about malformed EXIF.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
    Image.init()
    image = Image.open(io.BytesIO(content), formats=[f for f in _FORMATS if f in Image.OPEN])
    if image.width * image.height > limits.PIXELS:
        raise too_many_pixels()
    return image


def exif_orientation(image: Image.Image) -> int:
    """Malformed EXIF counts as none, as it does in a viewer."""
    with contextlib.suppress(BadImage), decoding():
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def turned(image: Image.Image, orientation: int) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails where one is malformed."""
    return image.transpose(_TURNS[orientation]) if orientation in _TURNS else image


def on_background(image: Image.Image, colour: Colour) -> Image.Image:
    """The image in RGB, with `colour` behind what is transparent."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA"))
    return image.convert("RGB")


def open_image(content: bytes) -> Image.Image:
    """A stored file in RGB, turned as its EXIF says.

    A dataset with a `PixelCoding` stores only opaque 8-bit files. In any other dataset, each
    16-bit file is scaled on its own, and what is transparent becomes white.
    """
    with decoding():
        image = identify(content)
        image.load()
        image = turned(image, exif_orientation(image))
        if image.mode == "F" or image.mode.startswith("I"):
            image = _eight_bits(image)
        return on_background(image, (255, 255, 255))


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit scan white."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0, neginf=0)
    low, high = min(0.0, values.min()), values.max()
    scales = {"F": (1, 255, 65535), "I": (255, 65535)}.get(image.mode, (65535,))
    white = next((scale for scale in scales if low == 0 and high <= scale), high)
    values -= low
    values *= 255 / ((white - low) or 1)
    return Image.fromarray(values.round().astype(np.uint8))


def fitted(image: Image.Image, resize: tuple[int, int], fit: Fit) -> Image.Image:
    """The image at the height and width `resize`."""
    shape = {"stretch": Image.Image.resize, "crop": ImageOps.fit, "pad": ImageOps.pad}[fit]
    result: Image.Image = shape(image, resize[::-1], Image.Resampling.BILINEAR)  # type: ignore[operator]
    return result


def as_png(image: Image.Image) -> bytes:
    """The pixels alone, without the EXIF that would turn them again."""
    file = io.BytesIO()
    Image.fromarray(np.asarray(image)).save(file, "PNG", compress_level=1)
    return file.getvalue()


def decode(
    content: bytes, resize: tuple[int, int], crop: tuple[int, ...], draws: np.ndarray | None
) -> np.ndarray:
    """A stored file as a model takes it."""
    return to_array(open_image(content), resize, crop, draws)


def is_plain_jpeg(content: bytes, most_pixels: int) -> bool:
    """Whether any JPEG decoder would give the pixels of `open_image`, and at most so many."""
    with decoding():
        image = identify(content)
    is_plain = image.format == "JPEG" and image.mode in ("RGB", "L")
    return is_plain and image.width * image.height <= most_pixels and exif_orientation(image) == 1


def crop_of(
    resize: tuple[int, int], crop: tuple[int, ...], draws: np.ndarray | None
) -> tuple[int, int, bool]:
    """The crop's top and left, and whether the image is mirrored before it is cut out."""
    (height, width), (crop_height, crop_width) = resize, crop
    if draws is None:
        return (height - crop_height) // 2, (width - crop_width) // 2, False
    top, left = int(draws[0] * (height - crop_height + 1)), int(draws[1] * (width - crop_width + 1))
    return top, left, bool(draws[2] < 0.5)


def to_array(
    image: Image.Image, resize: tuple[int, int], crop: tuple[int, ...], draws: np.ndarray | None
) -> np.ndarray:
    """Resize, then crop the centre; or, given three uniform draws, crop anywhere and mirror."""
    pixels = np.asarray(fitted(image, resize, "stretch"))
    top, left, mirrored = crop_of(resize, crop, draws)
    pixels = pixels[:, ::-1] if mirrored else pixels
    return pixels[top : top + crop[0], left : left + crop[1]].transpose(2, 0, 1)
