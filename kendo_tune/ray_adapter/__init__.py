"""Every Ray import outside the three hook modules."""
