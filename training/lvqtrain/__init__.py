"""Training LVQ-Capsule networks with PyTorch."""

from lvqtrain.capsules import LVQCapsule
from lvqtrain.network import LVQCapsuleNetwork
from lvqtrain.run import Checkpoint
from lvqtrain.training import train

__all__ = ["Checkpoint", "LVQCapsule", "LVQCapsuleNetwork", "train"]
