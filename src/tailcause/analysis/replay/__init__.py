"""What if: replays spans without one of their parts, through the same queue, device and ranks."""
