"""NVIDIA's cards: their dense peaks, and the device that each one is."""

import re

from pytest_hwbench.registry.devices import Card

# A peak holds for a whole name only. GeForce cards are listed with accumulation in fp32.
CARDS = {
    "Tesla T4": Card("t4", 8.1, None, 65, 16, 320, (7, 5), 40),
    "Tesla V100-SXM2-16GB": Card("v100", 15.7, None, 125, 16, 900, (7, 0), 80, 150),
    "Tesla V100-SXM2-32GB": Card("v100", 15.7, None, 125, 32, 900, (7, 0), 80, 150),
    "Tesla V100-PCIE-16GB": Card("v100", 14, None, 112, 16, 900, (7, 0), 80),
    "Tesla V100-PCIE-32GB": Card("v100", 14, None, 112, 32, 900, (7, 0), 80),
    "Tesla V100-DGXS-16GB": Card("v100", 15.7, None, 125, 16, 900, (7, 0), 80, 100),
    "Tesla V100-DGXS-32GB": Card("v100", 15.7, None, 125, 32, 900, (7, 0), 80, 100),
    "Tesla V100S-PCIE-32GB": Card("v100", 16.4, None, 130, 32, 1134, (7, 0), 80),
    "NVIDIA A10": Card("a10", 31.2, 62.5, 125, 24, 600, (8, 6), 72),
    "NVIDIA A10G": Card("a10g", 35, 35, 70, 24, 600, (8, 6), 80),
    "NVIDIA A100-SXM4-40GB": Card("a100", 19.5, 156, 312, 40, 1555, (8, 0), 108, 300),
    "NVIDIA A100-SXM4-80GB": Card("a100", 19.5, 156, 312, 80, 2039, (8, 0), 108, 300),
    "NVIDIA A100-PCIE-40GB": Card("a100", 19.5, 156, 312, 40, 1555, (8, 0), 108),
    "NVIDIA A100 80GB PCIe": Card("a100", 19.5, 156, 312, 80, 1935, (8, 0), 108),
    "NVIDIA L4": Card("l4", 30.3, 60, 121, 24, 300, (8, 9), 58),
    "NVIDIA L40S": Card("l40s", 91.6, 183, 362, 48, 864, (8, 9), 142),
    "NVIDIA H100 80GB HBM3": Card("h100", 66.9, 494.7, 989.4, 80, 3350, (9, 0), 132, 450),
    "NVIDIA H100 PCIe": Card("h100", 51.2, 378, 756, 80, 2000, (9, 0), 114),
    "NVIDIA H100 NVL": Card("h100", 60, 417.5, 835.5, 94, 3900, (9, 0), 132),
    "NVIDIA H200": Card("h200", 67, 494.5, 989, 141, 4800, (9, 0), 132, 450),
    "NVIDIA GH200 480GB": Card("gh200", 67, 494.5, 989, 96, 4000, (9, 0), 132),
    "NVIDIA B200": Card("b200", 75, 1100, 2250, 180, 7700, (10, 0), 148, 900),
    "NVIDIA GeForce RTX 2080 Ti": Card("rtx2080ti", 13.4, None, 53.8, 11, 616, (7, 5), 68),
    "NVIDIA GeForce RTX 3080": Card("rtx3080", 29.8, 29.8, 59.5, 10, 760, (8, 6), 68),
    "NVIDIA GeForce RTX 3090": Card("rtx3090", 35.6, 35.6, 71, 24, 936, (8, 6), 82),
    "NVIDIA GeForce RTX 4080": Card("rtx4080", 48.7, 48.7, 97.5, 16, 717, (8, 9), 76),
    "NVIDIA GeForce RTX 4090": Card("rtx4090", 82.6, 82.6, 165.2, 24, 1008, (8, 9), 128),
    "NVIDIA GeForce RTX 5090": Card("rtx5090", 104.8, 104.8, 209.5, 32, 1792, (12, 0), 170),
    "NVIDIA RTX A6000": Card("rtxa6000", 38.7, 77.4, 154.8, 48, 768, (8, 6), 84),
    "NVIDIA RTX 6000 Ada Generation": Card("rtx6000ada", 91.1, 182.1, 364.2, 48, 960, (8, 9), 142),
}

FAMILIES = {card.family: card for card in CARDS.values()}
"""One card of each device."""


def family_of(name: str) -> str | None:
    """Return the device of a card that is not listed, from the name that its driver gives."""
    # A MIG slice, or a vGPU profile such as `GRID V100-4Q` or `NVIDIA H100-1-10C`.
    if re.search(r"\bmig\b|\bgrid\b|-\d+[abcq]$", name.lower()):
        return None
    words = [x for x in re.findall(r"[a-z0-9]+", name.lower()) if x not in ("nvidia", "geforce")]
    if "rtx" in words:  # Any further word, such as Ti or Laptop, makes it another card.
        words = ["".join(words).removesuffix("generation")]
    return next((x for x in words if x in FAMILIES), "v100" if "v100s" in words else None)
