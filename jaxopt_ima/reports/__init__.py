"""Designs and comparisons as tables, pages and kernel configurations."""
