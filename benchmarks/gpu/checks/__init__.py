"""Each check is a function that takes `Findings`, and runs in a scratch folder."""
