"""Fisher information as a metric, a prior and a measure of a model's size."""

from fisherjax.geometry.divergences import jensen_shannon, kl
from fisherjax.geometry.geodesics import distance, geodesic
from fisherjax.geometry.volumes import description_length, jeffreys, mutual_information, volume

__all__ = [
    "description_length",
    "distance",
    "geodesic",
    "jeffreys",
    "jensen_shannon",
    "kl",
    "mutual_information",
    "volume",
]
