"""Reading other libraries' configs."""
