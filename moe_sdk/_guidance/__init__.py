"""Limits what a reply may draw: formats, forced calls, and the cap on reasoning."""
