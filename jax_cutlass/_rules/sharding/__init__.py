"""Runs products and layers on meshes."""
