"""Cards by name: what `plan --gpus` knows, and how fast a card is taken to be."""

import re
from typing import NamedTuple


class Speed(NamedTuple):
    flops: float  # a second, as large 16-bit products achieve
    bandwidth: float  # bytes a second, of the card's memory
    link: float  # bytes a second, to the host or to another card
    measured: bool = False


class KnownCard(NamedTuple):
    mebibytes: int  # as nvidia-smi shows
    capability: tuple[int, int]
    speed: Speed


# Shares of a data sheet's figures that training is assumed to reach.
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 0.7, 0.85
_PCIE_3, _PCIE_4, _PCIE_5, NVLINK = 12e9, 24e9, 48e9, 120e9
# Peak TFLOP/s of one multiprocessor, for cards that are not listed. The last capability that a card reaches counts.
_TFLOPS_PER_PROCESSOR = {(0, 0): 0.42, (7, 0): 1.4, (7, 5): 0.8, (8, 0): 2.9, (8, 6): 0.9, (8, 9): 1.3, (9, 0): 6.0}
_TFLOPS_PER_PROCESSOR |= {(10, 0): 12.0, (11, 0): 1.2}

CPU_SPEED = Speed(1e11, 1e10, 2e9)


def _estimate(tflops: float, gigabytes_a_second: float, link: float) -> Speed:
    """Data-sheet figures, with sums in fp32: that halves a GeForce's tensor cores, and leaves Pascal its fp32 rate."""
    return Speed(tflops * 1e12 * _OF_PEAK_FLOPS, gigabytes_a_second * 1e9 * _OF_PEAK_BANDWIDTH, link)


CARDS = {
    "gtx1070": KnownCard(8192, (6, 1), _estimate(6.5, 256, _PCIE_3)),
    "gtx1080ti": KnownCard(11264, (6, 1), _estimate(11.3, 484, _PCIE_3)),
    "p40": KnownCard(23040, (6, 1), _estimate(11.8, 346, _PCIE_3)),
    "p100": KnownCard(16384, (6, 0), _estimate(9.3, 732, _PCIE_3)),
    "v100-16gb": KnownCard(16384, (7, 0), _estimate(112, 900, _PCIE_3)),
    "v100-32gb": KnownCard(32768, (7, 0), _estimate(112, 900, _PCIE_3)),
    "t4": KnownCard(15360, (7, 5), _estimate(40, 320, _PCIE_3)),  # its power limit keeps it below the sheet's 65
    "rtx2080ti": KnownCard(11264, (7, 5), _estimate(54, 616, _PCIE_3)),
    "rtx3060": KnownCard(12288, (8, 6), _estimate(25, 360, _PCIE_4)),
    "rtx3090": KnownCard(24576, (8, 6), _estimate(71, 936, _PCIE_4)),
    "rtx4090": KnownCard(24564, (8, 9), _estimate(165, 1008, _PCIE_4)),
    "a10": KnownCard(23028, (8, 6), _estimate(125, 600, _PCIE_4)),
    "a6000": KnownCard(49140, (8, 6), _estimate(155, 768, _PCIE_4)),
    "l4": KnownCard(23034, (8, 9), _estimate(90, 300, _PCIE_4)),  # likewise, of 121
    "a100-40gb": KnownCard(40960, (8, 0), _estimate(312, 1555, _PCIE_4)),
    "a100-80gb": KnownCard(81920, (8, 0), _estimate(312, 1935, _PCIE_4)),
    "h100": KnownCard(81559, (9, 0), Speed(684e12, 3021e9, _PCIE_5, measured=True)),
}


def speed_of(name: str, capability: tuple[int, int], processors: int) -> Speed:
    """By the driver's name for a card, such as "Tesla V100-SXM2-16GB", or else by its size and generation."""
    # A laptop's chip or a slice of a card shares the name, but not the speed.
    whole = not re.search("Laptop|Max-Q|MIG", name)
    for key, card in CARDS.items():
        pattern = " ?".join(re.findall(r"[a-z]+|\d+", key.split("-")[0]))
        if whole and card.capability == capability and re.search(rf"(?i)\b{pattern}\b(?! Ti)", name):
            is_module = "SXM" in name or "HBM3" in name
            speed = card.speed._replace(measured=card.speed.measured and is_module)
            return speed._replace(link=NVLINK) if is_module else speed
    per_processor = [tflops for first, tflops in _TFLOPS_PER_PROCESSOR.items() if first <= capability][-1]
    return _estimate(processors * per_processor, processors * 10, _PCIE_4 if capability >= (8, 0) else _PCIE_3)
