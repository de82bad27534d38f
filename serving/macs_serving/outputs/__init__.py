"""Maps and pages."""
