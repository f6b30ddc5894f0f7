"""Parts with their norms and the residual stream around them."""
