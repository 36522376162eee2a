"""Each question's typed result, which works its facts out. `report` then draws them."""
