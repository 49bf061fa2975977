"""Scores for agents and world models."""
