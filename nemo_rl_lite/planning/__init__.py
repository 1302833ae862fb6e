"""The frozen Plan, the layout of the ranks, and the padding and packing that follow from them."""
