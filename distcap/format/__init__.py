"""What an output holds, on any storage. Needs no torch."""
