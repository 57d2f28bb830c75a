"""Long runs of `bt predict`: cut into units that can be answered apart, to resume or to spread over a cluster."""
