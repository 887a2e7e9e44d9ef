"""What attacks and evaluations found, as figures, files and pages."""
