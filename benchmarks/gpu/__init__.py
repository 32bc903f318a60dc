"""`make gpu-check`: what only a GPU can show, in one run of under ten minutes."""
