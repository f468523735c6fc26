"""Try the parts of a plugin that every test rests on, so that their faults are not taken for a kernel's."""
