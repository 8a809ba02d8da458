"""hipobj-rc-v2, on libibverbs. Whoever has the bytes writes them."""
