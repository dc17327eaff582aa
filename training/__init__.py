"""Makes the embedded demo model. Not part of the installed package."""
