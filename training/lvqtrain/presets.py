"""Named starting points for a recipe."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {
        "network": {
            "stem": [
                {"filters": 16},
                {"filters": 32, "stride": 2},
                {"filters": 32},
                {"filters": 64, "stride": 2},
                {"filters": 64},
                {"filters": 64},
                {"filters": 33, "kernel": 1, "linear": True},
            ],
            "layers": [
                {"capsules": 16},
                {"capsules": 16, "transformation": [64]},
                {"transformation": [64], "measure": "restricted_tangent"},
            ],
        },
    },
    "paper": {
        "network": {
            "stem": [
                {"filters": 33, "dropout": 0.25},
                {"filters": 65, "dropout": 0.25},
                {"filters": 65, "dropout": 0.25},
                {"filters": 65, "kernel": 5, "stride": 2, "dropout": 0.25},
                {"filters": 33, "linear": True, "dropout": 0.25},
                {"filters": 65, "linear": True, "dropout": 0.25},
                {"filters": 65, "linear": True},
            ],
            "layers": [
                {"capsules": 64, "rank": 16},
                {"capsules": 16, "rank": 16, "transformation": [64, 64]},
                {"rank": 16, "transformation": [128], "measure": "restricted_tangent"},
            ],
        },
    },
}

INK_AUGMENTATION = {
    "turn": 14,
    "scale": 0.16,
    "shear": 0.16,
    "warp": 0.06,
    "stroke": 1,
    "focus": 0.8,
}
"""Hands and pens differ, so any preset starts from these amounts in `ink` mode."""
