"""The built-in targets. Importing one registers it and its coders, as a plugin would."""
