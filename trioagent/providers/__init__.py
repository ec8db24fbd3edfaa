"""Model services: a sans-IO codec for each dialect, behind one transport and one retry layer."""
