"""Turn a class that declares an operator into Calls and test methods."""
