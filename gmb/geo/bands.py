"""Assign a role (red, NIR, alpha, ...) to each band of a raster."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gmb.errors import BandOrderError, ConfigError, Parameter, SceneError
from gmb.geo.remote import RasterPath

RGB_ROLES = ("red", "green", "blue")
BAND_ROLES = (*RGB_ROLES, "nir", "swir", "ndvi", "alpha", "other")
"""`ndvi` is stored NDVI, (NDVI + 1) / 2 on the band's own scale. `alpha` is a mask."""

SPECTRAL_INDICES = {"ndvi": ("nir", "red"), "ndwi": ("green", "nir"), "ndbi": ("swir", "nir")}
"""The two bands of each normalized difference. NDWI is McFeeters's (1996), and NDBI that of Zha et al. (2003)."""

COMMON_BAND_ORDERS = (
    "red,green,blue,nir",
    "blue,green,red,nir",
    "nir,red,green,blue",
    "other,blue,green,other,red,other,nir",
)
"""The band orders of aerial surveys, most satellites, some cameras, and 8-band WorldView imagery."""

_ROLE_PATTERNS = {
    # Matched first, so that "red edge" and "coastal blue" do not match red and blue.
    "other": r"other|skip|red ?edge|coastal|aerosol|swir ?[2-9]|thermal|lwir|tir|yellow|pan|panchromatic",
    "swir": r"swir ?1?|short ?wave",
    "nir": r"nir\d?|near ?ir|(near ?)?infra ?red|ir|pir|infra ?rouge|(nah(es)? ?)?infrarot|近红外",
    "ndvi": r"ndvi",
    "alpha": r"alpha|mask",
    "red": r"red|rouge|rot|rojo|rood|红色?",
    "green": r"green|vert|grun|gruen|verde|groen|绿色?",
    "blue": r"blue|bleu|blau|azul|blauw|蓝色?",
}
_ROLE_ABBREVIATIONS = {"r": "red", "g": "green", "b": "blue", "n": "nir", "a": "alpha", "-": "other"}


@dataclass(frozen=True)
class BandLayout:
    """The role of each band of a raster."""

    roles: tuple[str, ...]
    """One of `BAND_ROLES` per band."""
    detection_method: str
    """Display text that says how the roles were determined."""

    def find_band_index(self, role: str) -> int | None:
        return self.roles.index(role) if role in self.roles else None

    def get_source_roles(self, spectral_index: str) -> tuple[str, ...]:
        """Return the roles of the bands that `spectral_index` is computed from."""
        return (spectral_index,) if spectral_index in self.roles else SPECTRAL_INDICES[spectral_index]

    @property
    def rgb_indices(self) -> list[int]:
        return [self.roles.index(role) for role in RGB_ROLES]


@dataclass(frozen=True)
class BandMetadata:
    """The band metadata from which roles are detected."""

    path: RasterPath
    descriptions: Sequence[str | None]
    color_tags: Sequence[str]
    is_8_bit: bool
    is_png: bool
    is_mask: Callable[[int], bool]


def parse_band_role(text: str | None) -> str | None:
    """Parse a band name such as `Red`, `R`, `Band 4: near-infrared` or `Blue (450-510 nm)`. Return None if unknown."""
    text = (text or "").strip().casefold()
    unaccented = "".join(letter for letter in unicodedata.normalize("NFKD", text) if not unicodedata.combining(letter))
    normalized = re.sub(r"[\W_]+", " ", unaccented)
    matches = (role for role, pattern in _ROLE_PATTERNS.items() if re.search(rf"\b({pattern})(band)?\b", normalized))
    return _ROLE_ABBREVIATIONS.get(text) or next(matches, None)


def detect_band_roles(metadata: BandMetadata, band_order: str | None) -> BandLayout:
    """Return the roles from `band_order`, else from the band descriptions, else from the color interpretation tags.

    Raises:
        BandOrderError: If the metadata does not identify the red, green and blue bands.
    """
    band_count = len(metadata.color_tags)
    if band_count < 3:
        noun = "band" if band_count == 1 else "bands"
        raise SceneError(f"{metadata.path} has {band_count} {noun}. The model needs red, green and blue.")
    tag_roles = [parse_band_role(tag) for tag in metadata.color_tags]
    if band_order:
        named_roles = _parse_band_order(band_order, metadata)
        remaining_bands = range(len(named_roles), band_count)
        named_roles += [
            "alpha" if tag_roles[band] == "alpha" and metadata.is_mask(band) else "other" for band in remaining_bands
        ]
        return BandLayout(tuple(named_roles), "as given")

    # GDAL tags any three 8-bit bands as red, green and blue by default, so a description takes precedence over a tag.
    description_roles = [parse_band_role(text) for text in metadata.descriptions]
    roles = [
        role or (tag if tag not in description_roles else None)
        for role, tag in zip(description_roles, tag_roles, strict=True)
    ]
    for band, role in enumerate(roles):
        if role == "alpha" and not metadata.is_mask(band):
            roles[band] = "other" if metadata.is_png else None
    detection_method = (
        "from the band descriptions" if set(description_roles) & set(RGB_ROLES) else "from the colour tags"
    )
    unknown_bands = [band for band, role in enumerate(roles) if role is None]
    if not set(roles) & set(RGB_ROLES) and _can_assume_rgb_order(roles, unknown_bands, metadata):
        roles[:3] = RGB_ROLES
        unknown_bands = unknown_bands[3:]
        detection_method = "assumed, as the file does not say"
    if any(roles.count(role) != 1 for role in RGB_ROLES):
        raise _build_ambiguity_error(metadata, roles)
    if unknown_bands and "nir" not in roles and (len(unknown_bands) == 1 or metadata.is_8_bit):
        if metadata.is_mask(unknown_bands[0]):
            roles[unknown_bands[0]] = "alpha"
        else:
            roles[unknown_bands[0]] = "other" if metadata.is_png else "nir"
    # The scale of a band described as NDVI is unknown, so it is used only if `band_order` names it.
    return BandLayout(tuple("other" if role in (None, "ndvi") else str(role) for role in roles), detection_method)


def is_mask_band(values: NDArray) -> bool:
    """Return whether nearly all `values` are close to 0 or to full scale, as in a lossily compressed alpha band."""
    values = values[np.isfinite(values)].astype(float)
    maximum = values.max(initial=0)
    if maximum == 0:
        return True
    full_scale = next(
        (full_scale for full_scale in (1, 255, 2047, 4095, 32767, 65535) if 0.98 * full_scale <= maximum <= full_scale),
        None,
    )
    if full_scale is None:
        return False
    low_fraction = np.mean(values <= 0.06 * full_scale)
    high_fraction = np.mean(values >= 0.94 * full_scale)
    # Water is near 0 in the near infrared too, but the land beside it is not near full scale.
    return bool(low_fraction + high_fraction >= 0.9 and high_fraction >= 0.5 * (1 - low_fraction))


def _can_assume_rgb_order(roles: list[str | None], unknown_bands: list[int], metadata: BandMetadata) -> bool:
    has_only_three_bands = len(unknown_bands) == 3 and "nir" not in roles
    return unknown_bands[:3] == [0, 1, 2] and (metadata.is_8_bit or has_only_three_bands)


def _build_ambiguity_error(metadata: BandMetadata, roles: list[str | None]) -> SceneError:
    value_roles = [role for role in roles if role != "alpha"]
    if len(value_roles) < 3:
        return SceneError(f"{metadata.path} has fewer than 3 bands besides alpha. The model needs red, green and blue.")
    if len(value_roles) == 3 and "nir" in value_roles:
        names = ", ".join(role or "unnamed" for role in value_roles)
        return BandOrderError(
            t"{metadata.path} is a false-color image ({names}), and the model needs red, green and blue. "
            t"If these band names are wrong, set the band order with {Parameter('bands')}."
        )
    return BandOrderError(
        t"{metadata.path} has {len(roles)} bands, and its metadata does not identify red, green and blue. "
        t"Set the band order with {Parameter('bands')}, such as blue,green,red,nir."
    )


def _parse_band_order(band_order: str, metadata: BandMetadata) -> list[str]:
    names = re.split(r"\s*[,;]\s*" if re.search("[,;]", band_order) else r"\s+", band_order.strip(" ,;"))
    if len(names) == 1 and set(band_order.casefold()) <= set(_ROLE_ABBREVIATIONS):
        names = list(band_order)
    roles = []
    for name in names:
        if (role := parse_band_role(name)) is None:
            raise ConfigError(
                t"{Parameter('bands')} has the unknown band {name!r}. Expected one of: {', '.join(BAND_ROLES)}."
            )
        roles.append(role)
    if len(roles) > len(metadata.color_tags):
        raise ConfigError(
            t"{Parameter('bands')} names {len(roles)} bands, but {metadata.path} has {len(metadata.color_tags)}."
        )
    if any(role not in roles for role in RGB_ROLES) or any(roles.count(role) > 1 for role in BAND_ROLES[:-1]):
        raise ConfigError(t"{Parameter('bands')} must name red, green and blue, and no band twice; got {band_order!r}.")
    return roles
