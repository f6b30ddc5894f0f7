"""GPUs by name, from their data sheets: what `plan --gpus` knows. This machine's GPUs are measured instead."""

from typing import NamedTuple

# Bytes a second, each way.
_PCIE_3 = 12e9
_PCIE_4 = 24e9
_PCIE_5 = 48e9
NVLINK = 120e9
# Shares of a data sheet's figures that training is assumed to reach.
_OF_PEAK_FLOPS = 0.7
_OF_PEAK_BANDWIDTH = 0.85


class Speed(NamedTuple):
    flops: float  # a second, as large 16-bit matmuls achieve
    bandwidth: float  # bytes a second, of the GPU's memory
    link: float = _PCIE_3  # to another GPU, where the links have not been timed
    host_link: float = _PCIE_3  # from pinned host memory
    measured: bool = False


class DataSheet(NamedTuple):
    gib: float  # the memory that CUDA offers, which is less than nvidia-smi's total
    capability: tuple[int, int]
    speed: Speed


CPU_SPEED = Speed(1e11, 1e10, 2e9, 5e9)


def _estimate(tflops: float, gigabytes_a_second: float, link: float, host_link: float | None = None) -> Speed:
    """Data-sheet figures, for fp32 accumulation: half of a GeForce's tensor-core rate, and Pascal's fp32 rate."""
    flops = tflops * 1e12 * _OF_PEAK_FLOPS
    return Speed(flops, gigabytes_a_second * 1e9 * _OF_PEAK_BANDWIDTH, link, host_link or link)


# A GPU with only eight PCIe lanes is listed with the link of the generation before.
GPUS = {
    "gtx1070": DataSheet(7.90, (6, 1), _estimate(6.5, 256, _PCIE_3)),
    "gtx1080ti": DataSheet(10.90, (6, 1), _estimate(11.3, 484, _PCIE_3)),
    "p40": DataSheet(22.37, (6, 1), _estimate(11.8, 346, _PCIE_3)),
    "p100": DataSheet(15.89, (6, 0), _estimate(9.3, 732, _PCIE_3)),
    "v100-16gb": DataSheet(15.75, (7, 0), _estimate(112, 900, _PCIE_3)),
    "v100-32gb": DataSheet(31.73, (7, 0), _estimate(112, 900, _PCIE_3)),
    "t4": DataSheet(14.56, (7, 5), _estimate(40, 320, _PCIE_3)),  # its power limit keeps it below the sheet's 65
    "rtx2080ti": DataSheet(10.57, (7, 5), _estimate(54, 616, _PCIE_3)),
    "rtx3060": DataSheet(11.62, (8, 6), _estimate(25, 360, _PCIE_4)),
    "rtx3090": DataSheet(23.55, (8, 6), _estimate(71, 936, _PCIE_4)),
    "rtx4060ti-8gb": DataSheet(7.60, (8, 9), _estimate(44, 288, _PCIE_3)),
    "rtx4060ti-16gb": DataSheet(15.57, (8, 9), _estimate(44, 288, _PCIE_3)),
    "rtx4070": DataSheet(11.56, (8, 9), _estimate(58, 504, _PCIE_4)),
    "rtx4070super": DataSheet(11.56, (8, 9), _estimate(71, 504, _PCIE_4)),
    "rtx4070ti": DataSheet(11.56, (8, 9), _estimate(80, 504, _PCIE_4)),
    "rtx4070tisuper": DataSheet(15.55, (8, 9), _estimate(88, 672, _PCIE_4)),
    "rtx4080": DataSheet(15.55, (8, 9), _estimate(97, 717, _PCIE_4)),
    "rtx4080super": DataSheet(15.55, (8, 9), _estimate(104, 736, _PCIE_4)),
    "rtx4090": DataSheet(23.51, (8, 9), _estimate(165, 1008, _PCIE_4)),
    "rtx5050": DataSheet(7.50, (12, 0), _estimate(26, 320, _PCIE_4)),
    "rtx5060": DataSheet(7.50, (12, 0), _estimate(38, 448, _PCIE_4)),
    "rtx5060ti-8gb": DataSheet(7.50, (12, 0), _estimate(47, 448, _PCIE_4)),
    "rtx5060ti-16gb": DataSheet(15.45, (12, 0), _estimate(47, 448, _PCIE_4)),
    "rtx5070": DataSheet(11.49, (12, 0), _estimate(62, 672, _PCIE_5)),
    "rtx5070ti": DataSheet(15.45, (12, 0), _estimate(88, 896, _PCIE_5)),
    "rtx5080": DataSheet(15.45, (12, 0), _estimate(113, 960, _PCIE_5)),
    "rtx5090": DataSheet(31.34, (12, 0), _estimate(210, 1792, _PCIE_5)),
    "a10": DataSheet(21.98, (8, 6), _estimate(125, 600, _PCIE_4)),
    "a6000": DataSheet(47.40, (8, 6), _estimate(155, 768, _PCIE_4)),
    "l4": DataSheet(21.95, (8, 9), _estimate(90, 300, _PCIE_4)),  # its power limit keeps it below the sheet's 121
    "l40s": DataSheet(44.39, (8, 9), _estimate(362, 864, _PCIE_4)),
    "rtx6000ada": DataSheet(47.37, (8, 9), _estimate(364, 960, _PCIE_4)),
    "rtxpro6000": DataSheet(94.97, (12, 0), _estimate(500, 1792, _PCIE_5)),
    "a100-40gb": DataSheet(39.38, (8, 0), _estimate(312, 1555, NVLINK, _PCIE_4)),
    "a100-80gb": DataSheet(79.14, (8, 0), _estimate(312, 2039, NVLINK, _PCIE_4)),
    "a100-pcie": DataSheet(79.14, (8, 0), _estimate(312, 1935, _PCIE_4)),
    "a800": DataSheet(79.14, (8, 0), _estimate(312, 2039, NVLINK, _PCIE_4)),
    "h100": DataSheet(79.10, (9, 0), _estimate(989, 3350, NVLINK, _PCIE_5)),
    "h100-pcie": DataSheet(79.10, (9, 0), _estimate(756, 2000, _PCIE_5)),
    "h800": DataSheet(79.10, (9, 0), _estimate(989, 3350, NVLINK, _PCIE_5)),
    "h200": DataSheet(139.72, (9, 0), _estimate(989, 4800, NVLINK, _PCIE_5)),
    "b200": DataSheet(178.35, (10, 0), _estimate(2250, 8000, NVLINK, _PCIE_5)),
}
