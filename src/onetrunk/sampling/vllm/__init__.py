"""Sampling with a vLLM server. Only the first process talks to it, and none imports vLLM."""
