"""Measures of generated text, each usable as a reward and in evaluation."""
