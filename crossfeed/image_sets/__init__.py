"""Labelled image sets with their preprocessing."""
