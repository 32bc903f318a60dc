"""One offline page that shows what runs did. Nothing here imports torch."""
