"""What is known without torch: tasks, names, families, and what a model file holds."""
