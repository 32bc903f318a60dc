"""From files, folders, hub sets and lists to rows with the standard columns."""
