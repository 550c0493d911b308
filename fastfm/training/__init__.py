"""The trainer: what is learned (tasks), with which settings (recipes), and how (loop)."""
