"""A loaded model on its engine, offering each pass that methods and evaluation ask for."""
