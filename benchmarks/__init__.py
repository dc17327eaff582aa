"""Speed and full-size parity, measured against peers. Not part of the installed package."""
