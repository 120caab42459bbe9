"""The wrapper: an optimizer that clips before it steps."""

from funclip.bridge._optimizer.settings import GradientClipping
from funclip.bridge._optimizer.wrapper import GradientClippingOptimizer, stabilize

__all__ = ["GradientClipping", "GradientClippingOptimizer", "stabilize"]
