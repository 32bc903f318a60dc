"""From text to numbers: rewards, metrics and evaluation."""
