"""From a raw scan to a brain in MNI152 space, with a verdict on how well that went."""
