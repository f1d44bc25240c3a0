"""Libraries that take over a call, because their arrays hold labels, masks, chunks or gradients."""
