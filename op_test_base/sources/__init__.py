"""Where Calls come from: declared classes, classic classes and captures."""
