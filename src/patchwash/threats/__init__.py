"""What an attacker may change, and how it reaches the picture."""
