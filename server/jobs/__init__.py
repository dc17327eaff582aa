"""Jobs: requests that are stored, and so outlive the process that accepted them."""
