"""The commands' frame, progress and pages."""
