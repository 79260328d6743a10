"""The parts of everything.py: its rows, their inputs, and how they are measured and judged."""
