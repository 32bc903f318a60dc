"""Giving rows of any shape the standard columns."""
