"""From a volume's stored values to what a network sees: scale, polarity, grey levels and tissue."""
