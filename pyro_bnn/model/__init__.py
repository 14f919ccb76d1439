"""Models, their data, and what one run of a model shows about its sites and rows."""
