"""`distcap show` and `report`: tokens with their values, and the page of plots."""
